// Keeps an output from overwriting a checkpoint of the run that is being averaged.
#pragma once

#include "select/selection.h"
#include "store/store.h"

namespace ckavg {

/// Throws if writing `output` would replace a checkpoint of the run that `choice` was made from,
/// whether or not that checkpoint was chosen. `overwrite` allows it only for a checkpoint that is
/// not named like the run's series.
void check_spares_run(const Choice& choice, const Location& output, bool overwrite);

}  // namespace ckavg
