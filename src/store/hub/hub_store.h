#pragma once

#include "store/store.h"

namespace ckavg::hub {

/// Returns the store for hf://. Each branch is pinned to one commit until the store is refreshed,
/// so that a push cannot mix two versions of a model.
Store& hub_store();

}  // namespace ckavg::hub
