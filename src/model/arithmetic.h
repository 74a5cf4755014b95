#pragma once

#include <cstddef>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// How the inputs are combined: the sum of factor times input, over a divisor.
struct Arithmetic {
  /// One for each input. A plain mean has factors of 1 and divides once, as the usual scripts do.
  std::vector<double> factors;
  double divisor = 1;

  /// The same as whole numbers, so that integer tensors get an exact mean.
  std::vector<Int128> integer_factors;
  Int128 integer_divisor = 1;

  bool sums_to_one = true;
  bool sum_in_float64 = false;

  static Arithmetic uniform(size_t count);

  /// Weights that are not finite, or cannot be scaled to sum to 1, are a usage error.
  static Arithmetic weighted(const std::vector<double>& weights, bool normalize);

  [[nodiscard]] double share(size_t input) const { return factors[input] / divisor; }
};

}  // namespace ckavg
