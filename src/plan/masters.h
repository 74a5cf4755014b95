// An optimizer's master weights would undo an average at the first step of a resume, so they are
// averaged too. They may be flat or in any order, so each is matched by its name alone.
#pragma once

#include "ckavg/options.h"
#include "plan/plan.h"

namespace ckavg {

/// Whether the donor has any that the output would keep. The other inputs must then be open in
/// `Scope::whole`.
bool keeps_masters(const Checkpoint& donor, const AverageOptions& options);

/// Gives each its mean or, if they cannot all be matched, warns and leaves them all.
void add_masters(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                 const AverageOptions& options, const std::shared_ptr<const Arithmetic>& arithmetic,
                 Plan& plan);

}  // namespace ckavg
