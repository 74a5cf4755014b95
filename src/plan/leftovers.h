// Every floating tensor of the donor (the input whose structure the output keeps) is averaged, is
// known to be optimizer state or bookkeeping, or is named in a warning. This file produces those
// warnings.
#pragma once

#include <span>

#include "plan/plan.h"

namespace ckavg {

/// Returns a warning that names the weights that the plan has not handled, if any. `taken[i]` is
/// whether the plan has handled the donor's entry i, and `taken_keys` are the keys of the handled
/// entries. `user_chose` is true if --key said what to average.
Diagnostics account_for_leftovers(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                                  const std::vector<bool>& taken,
                                  const std::vector<std::string>& taken_keys, AveragedSets sets,
                                  bool user_chose);

}  // namespace ckavg
