#pragma once

#include "select/selection.h"
#include "store/store.h"

namespace ckavg {

/// Throws if writing `output` would replace a checkpoint of the run that `choice` was made from,
/// whether that was chosen or not. `overwrite` allows it only for a stray.
void check_spares_run(const Choice& choice, const Location& output, bool overwrite);

}  // namespace ckavg
