// An optimizer's master weights would undo an average at the first step of a resume, so they are
// averaged too. They may be flat or in any order, so each is matched by its name alone.
#pragma once

#include "plan/plan.h"

namespace ckavg {

/// Whether the output would keep master weights of the donor's. If so, the other inputs must be
/// open in `Scope::whole` for `add_masters`.
bool keeps_masters(const Checkpoint& donor, const Recipe& recipe);

/// Gives each master weight its mean. If any cannot be matched, warns and leaves all of them.
void add_masters(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                 const Recipe& recipe, const std::shared_ptr<const Arithmetic>& arithmetic,
                 Plan& plan);

}  // namespace ckavg
