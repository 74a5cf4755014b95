// Master weights are the full-precision copy of the model that an optimizer keeps in
// mixed-precision training. They would overwrite an average at the first step of a resume, so they
// are averaged too. Master weights may be flattened or in any order, so each is matched by its name
// alone.
#pragma once

#include "plan/plan.h"

namespace ckavg {

/// Returns whether the output would keep any of the donor's master weights. If so, the other inputs
/// must be open in `Scope::whole` for `add_masters`.
bool keeps_masters(const Checkpoint& donor, const Recipe& recipe);

/// Sets the plan's value of each master weight to the mean over the inputs. If any master weight
/// cannot be matched, warns and keeps the donor's values for all.
void add_masters(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                 const Recipe& recipe, const std::shared_ptr<const Arithmetic>& arithmetic,
                 Plan& plan);

}  // namespace ckavg
