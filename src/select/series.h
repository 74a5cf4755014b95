// A series is the checkpoints that one training names alike. A folder may hold several: folds,
// seeds, an EMA beside the model, the files of two callbacks.
#pragma once

#include "select/run.h"

namespace ckavg {

/// Reduces `run.members` to the one series that the user means, plus the unnumbered files that
/// belong to that series, such as "last.pt". Throws if the choice of series is ambiguous.
void keep_one_series(Run& run, const Selection& selection, CheckpointCache& cache);

}  // namespace ckavg
