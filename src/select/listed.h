// Inputs that the user lists are taken as they are. This only says where they look wrong.
#pragma once

#include <optional>
#include <span>

#include "base/diagnostics.h"
#include "frameworks/profile.h"

namespace ckavg {

/// The stored step, or else the one in the name.
std::optional<int64_t> step_of(const std::filesystem::path& path, const Facts& facts);

/// `inputs` and their `facts` are oldest first, by the user's word. `order_matters` if they are
/// weighed by age.
Diagnostics check_listed(std::span<const CheckpointPtr> inputs, std::span<const Facts> facts,
                         bool order_matters);

}  // namespace ckavg
