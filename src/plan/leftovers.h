// Every floating tensor of the donor is averaged, is known to be an optimizer's or bookkeeping, or
// is named in a warning. This gives those warnings.
#pragma once

#include <span>

#include "plan/plan.h"

namespace ckavg {

/// `taken` is all that the plan has dealt with, by entry. `user_chose` if --key said what to
/// average.
Diagnostics account_for_leftovers(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                                  const std::vector<bool>& taken, AveragedSets sets,
                                  bool user_chose);

}  // namespace ckavg
