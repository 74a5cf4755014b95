#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "model/checkpoint.h"

namespace ckavg {

/// Finds the weights that are quantisation codes or their scales. Returns a map from each such
/// entry's index to its scheme's name. Libraries store codes and scales as ordinary integers and
/// floats, so only the names and the config identify them.
std::unordered_map<size_t, std::string_view> find_quantised(const Checkpoint& checkpoint,
                                                            const Weights& weights);

}  // namespace ckavg
