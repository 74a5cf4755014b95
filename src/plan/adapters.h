// LoRA's update is the product of two factors, and the product of their means is not the mean of
// the products. This measures the difference, or does away with it.
#pragma once

#include "plan/matching.h"
#include "plan/plan.h"

namespace ckavg {

/// Says how far the update is off if the factors are averaged one by one.
void report_error_of_factors(const MatchedSet& model, const Arithmetic& weights,
                             Diagnostics& found);

/// Stacks the inputs' factors A, and puts their factors B side by side, each times its share and
/// its scale. The update is then the mean of theirs, and the rank is the sum.
///
/// It gives the donor's entries that it has dealt with.
std::vector<size_t> join_factors(std::span<const CheckpointPtr> inputs, size_t donor,
                                 const MatchedSet& model, const Arithmetic& weights,
                                 AveragedSets sets, Plan& plan);

}  // namespace ckavg
