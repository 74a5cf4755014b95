#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// The weights of a Sum: each term is multiplied by its factor, and the total is divided once.
struct Arithmetic {
  /// One for each term. A plain mean has factors of 1 and divides by the count, as the usual
  /// scripts do, and so gives their bits.
  std::vector<double> factors;
  double divisor = 1;

  /// The same weights as whole numbers, so that integer tensors get an exact mean.
  std::vector<Int128> integer_factors;
  Int128 integer_divisor = 1;

  bool sums_to_one = true;
  bool sum_in_float64 = false;

  static Arithmetic uniform(size_t count);

  /// From the user's weights. Weights that are not finite, are all 0, or cannot be scaled to sum to
  /// 1 are a usage error.
  static Arithmetic weighted(const std::vector<double>& weights, bool normalize);

  /// Uses `factors` as they are, even if all are 0. They must be finite, and total less than
  /// `kLargestTotal` in size.
  static Arithmetic multipliers(const std::vector<double>& factors);

  /// The mean of the terms that are `present`, with their weights scaled to sum to 1. The others
  /// get a factor of 0. Empty if those weights sum to 0.
  [[nodiscard]] std::optional<Arithmetic> among(const std::vector<bool>& present) const;

  /// Beyond this, the integer factors would overflow.
  static constexpr double kLargestTotal = 1e12;

  [[nodiscard]] double share(size_t term) const { return factors[term] / divisor; }

  /// A term of weight 0 is left out and not multiplied, because 0 times infinity is NaN.
  [[nodiscard]] bool includes(size_t term) const { return factors[term] != 0; }
};

}  // namespace ckavg
