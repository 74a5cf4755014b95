#pragma once

#include "formats/writer.h"

namespace ckavg {

/// Writes THUMT's folder: average-0 or average-0.pt at step 0, and the run's *.json.
Writer thumt_writer(const Checkpoint& donor);

}  // namespace ckavg
