#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// The weights of a Sum: each term is multiplied by its factor, and the total is divided once.
struct Arithmetic {
  /// One factor for each term. A plain mean has factors of 1 and divides by the count, as the usual
  /// averaging scripts do, and so matches their results bit for bit.
  std::vector<double> factors;
  double divisor = 1;

  /// The same weights as whole numbers, so that integer tensors get an exact mean.
  std::vector<Int128> integer_factors;
  Int128 integer_divisor = 1;

  bool sums_to_one = true;
  bool sum_in_float64 = false;

  static Arithmetic uniform(size_t count);

  /// Builds the arithmetic for the user's weights. Throws a usage error if the weights are not
  /// finite, are all 0, or cannot be scaled to sum to 1.
  static Arithmetic weighted(const std::vector<double>& weights, bool normalize);

  /// Uses `factors` as they are, even if all are 0. The factors must be finite, and their absolute
  /// values must total less than `kLargestTotal`.
  static Arithmetic multipliers(const std::vector<double>& factors);

  /// Returns the mean of only the `present` terms, with their weights scaled to sum to 1. The other
  /// terms get a factor of 0. Returns nothing if the present weights sum to 0.
  [[nodiscard]] std::optional<Arithmetic> among(const std::vector<bool>& present) const;

  /// With a larger total of weights, the integer factors would overflow.
  static constexpr double kLargestTotal = 1e12;

  [[nodiscard]] double share(size_t term) const { return factors[term] / divisor; }

  /// A term of weight 0 is left out and not multiplied, because 0 times infinity is NaN.
  [[nodiscard]] bool includes(size_t term) const { return factors[term] != 0; }
};

}  // namespace ckavg
