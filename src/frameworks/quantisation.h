#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "model/checkpoint.h"

namespace ckavg {

/// The weights that are quantisation codes or their scales, by entry, each with its scheme's name.
/// Libraries store these as ordinary integers and floats, so only the names and the config can
/// tell.
std::unordered_map<size_t, std::string_view> find_quantised(const Checkpoint& checkpoint,
                                                            const Weights& weights);

}  // namespace ckavg
