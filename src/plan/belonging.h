// Checks that inputs with matching names and shapes also belong together.
#pragma once

#include <span>

#include "engine/comparison.h"
#include "plan/plan.h"

namespace ckavg {

/// Fills in the plan's distances. Warns if an input comes from another initialisation or has
/// diverged, or if the inputs differ in what their numbers mean, as when their configs disagree.
void warn_if_unrelated(std::span<const CheckpointPtr> inputs, size_t donor, bool is_one_run,
                       Plan& plan);

/// Returns each input's distance from the others, and warns of any input that is unrelated to the
/// donor or has diverged. `paths` name the inputs.
std::vector<std::optional<double>> check_distances(const std::vector<std::string>& paths,
                                                   size_t donor,
                                                   std::span<const Counterparts> tensors,
                                                   bool is_one_run, Diagnostics& found);

}  // namespace ckavg
