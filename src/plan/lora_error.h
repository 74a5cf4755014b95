// LoRA's update is the product of two factors, and the product of their means is not the mean of
// the products. Averaging the factors one by one therefore has an error, which is measured here.
#pragma once

#include "model/arithmetic.h"
#include "plan/matching.h"

namespace ckavg {

/// Measures the error on a sample of the donor's modules, and returns a note or, if the error is
/// large or cannot be measured, a warning. Returns nothing if `set` has no factors.
Diagnostics report_error_of_factors(const Checkpoint& donor, const MatchedSet& set,
                                    const Arithmetic& weights);

}  // namespace ckavg
