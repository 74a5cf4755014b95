// Every floating tensor of the donor is averaged, is known to be optimizer state or bookkeeping, or
// is named in a warning. This file gives those warnings.
#pragma once

#include <span>

#include "plan/plan.h"

namespace ckavg {

/// `taken` says for each of the donor's entries whether the plan has dealt with it, and
/// `taken_keys` are the keys of those entries. `user_chose` is
/// true if --key said what to average.
Diagnostics account_for_leftovers(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                                  const std::vector<bool>& taken,
                                  const std::vector<std::string>& taken_keys, AveragedSets sets,
                                  bool user_chose);

}  // namespace ckavg
