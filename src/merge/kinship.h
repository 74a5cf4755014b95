// Checks that the inputs of a merge belong with their base and with each other.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "merge/base_model.h"
#include "merge/merge_plan.h"

namespace ckavg::merging {

/// Warns of configs and vocabularies that differ, of a model that was not trained from the base,
/// and of weights that the merge leaves out. Returns each input's distance from the others, or
/// nullopt for an adapter. `variants` has one element for each input.
std::vector<std::optional<double>> check_inputs_match_base(const BaseModel& base,
                                                           std::span<const Ingredient> inputs,
                                                           std::span<const Variant> variants,
                                                           const Recipe& recipe,
                                                           Diagnostics& found);

}  // namespace ckavg::merging
