// Checks the inputs that the user listed explicitly. The list is used as given, so the checks only
// warn.
#pragma once

#include <optional>
#include <span>

#include "base/diagnostics.h"
#include "frameworks/profile.h"

namespace ckavg {

/// Returns the checkpoint's stored step, or else the step or epoch in its name.
std::optional<int64_t> step_of(const std::filesystem::path& path, const Facts& facts);

/// Returns warnings about unfinished saves, a wrong order, the shards of different ranks, and a run
/// given as the only input. `inputs` and `facts` are in the user's order, which is assumed to be
/// oldest first. `order_matters` is true if the inputs are weighted by age.
Diagnostics check_listed(std::span<const CheckpointPtr> inputs, std::span<const Facts> facts,
                         bool order_matters);

}  // namespace ckavg
