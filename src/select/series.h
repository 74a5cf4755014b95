// A series is the checkpoints that one training names alike. A folder may hold several: folds,
// seeds, an EMA beside the model, the files of two callbacks.
#pragma once

#include "select/run.h"

namespace ckavg {

/// Leaves the members of the one series that is meant, with the unnumbered files that belong to it,
/// such as "last.pt". It is an error if there is no telling which that is.
void keep_one_series(Run& run, const Selection& selection, CheckpointCache& cache);

}  // namespace ckavg
