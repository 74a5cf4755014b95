// Checks that inputs with matching names and shapes also belong together.
#pragma once

#include <span>

#include "plan/plan.h"

namespace ckavg {

/// Fills in the plan's distances. Warns of an input from another initialisation, of one that has
/// diverged, and of differences in what the numbers mean.
void warn_if_unrelated(std::span<const CheckpointPtr> inputs, size_t donor, bool is_one_run,
                       Plan& plan);

}  // namespace ckavg
