#pragma once

#include "formats/writer.h"

namespace ckavg {

/// Returns a writer for THUMT's output folder: average-0 or average-0.pt at step 0, and copies of
/// the run's *.json. `donor`, the input that supplies all that is not averaged, must outlive the
/// writer.
Writer thumt_writer(const Checkpoint& donor);

}  // namespace ckavg
