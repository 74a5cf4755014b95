#pragma once

#include <span>

#include "model/checkpoint.h"

namespace ckavg {

/// Warns of what the stores know without reading: that two inputs are the same, or that nothing
/// would show if one were replaced while it is read.
Diagnostics check_identities(std::span<const CheckpointPtr> inputs);

}  // namespace ckavg
