#pragma once

#include "store/store.h"

namespace ckavg::hub {

/// Serves hf://. A branch is taken at one commit until the store is refreshed, so that a push
/// cannot mix two versions of a model.
Store& hub_store();

}  // namespace ckavg::hub
