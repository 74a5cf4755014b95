#pragma once

#include <span>

#include "model/checkpoint.h"

namespace ckavg {

/// Returns the warnings that need only the stores' metadata: two inputs are the same file or have
/// the same hash, an input comes from a cache that may be stale, or a remote input could be
/// replaced unnoticed while being read.
Diagnostics check_identities(std::span<const CheckpointPtr> inputs);

}  // namespace ckavg
