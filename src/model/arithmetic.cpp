#include "model/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

// Returns the integer nearest to weight * 10^digits. Formatting the weight as text is exact,
// whereas multiplying by a power of ten would round.
int64_t shift_decimal_point(double weight, int digits) {
  if (digits < 0) return std::llround(weight / std::pow(10.0, -digits));
  std::string text = fmt::format("{:.{}f}", weight, digits);
  std::erase(text, '.');
  return parse_integer(text).value();
}

// Users write weights as decimals. Weights of 0.1 and 0.9 on the integers 0 and 10 must yield 9,
// and not 8.999... truncated to 8. So the weights are scaled by a power of ten until `size`, the
// sum of their absolute values, has 15 digits, and are then rounded.
void set_integer_factors(const std::vector<double>& weights, double size, Arithmetic& arithmetic) {
  const int digits = 14 - static_cast<int>(std::floor(std::log10(size)));
  Int128 total = 0;
  for (const double weight : weights) {
    arithmetic.integer_factors.push_back(shift_decimal_point(weight, digits));
    total += arithmetic.integer_factors.back();
  }
  arithmetic.integer_divisor = arithmetic.sums_to_one ? total : 1;
  for (int i = 0; !arithmetic.sums_to_one && i < std::min(digits, 38); ++i) {
    arithmetic.integer_divisor *= 10;
  }
}

}  // namespace

Arithmetic Arithmetic::uniform(size_t count) {
  return {.factors = std::vector<double>(count, 1),
          .divisor = static_cast<double>(count),
          .integer_factors = std::vector<Int128>(count, 1),
          .integer_divisor = static_cast<Int128>(count)};
}

Arithmetic Arithmetic::weighted(const std::vector<double>& weights, bool normalize) {
  double total = 0;
  double size = 0;
  for (const double weight : weights) {
    total += weight;
    size += std::abs(weight);
  }
  if (!std::isfinite(size) || size == 0) {
    fail(ErrorKind::usage, "the weights must be finite, and not all 0");
  }
  if (normalize && std::abs(total) <= 1e-9 * size) {
    fail(ErrorKind::usage,
         "the weights sum to 0, so they cannot be scaled to sum to 1. Add --no-normalize to use "
         "them as they are");
  }
  if (!normalize && size >= kLargestTotal) {
    fail(ErrorKind::usage, "the weights must total less than 1e12");
  }

  Arithmetic arithmetic{.factors = weights,
                        .sums_to_one = normalize || std::abs(total - 1) < 1e-12};
  if (arithmetic.sums_to_one &&
      std::ranges::count(weights, weights.front()) == std::ssize(weights)) {
    return uniform(weights.size());
  }
  for (double& factor : arithmetic.factors) factor /= normalize ? total : 1;
  set_integer_factors(weights, size, arithmetic);
  return arithmetic;
}

std::optional<Arithmetic> Arithmetic::among(const std::vector<bool>& present) const {
  std::vector<double> weights = factors;
  double total = 0;
  double size = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!present[i]) weights[i] = 0;
    total += weights[i];
    size += std::abs(weights[i]);
  }
  if (std::abs(total) <= 1e-9 * size) return std::nullopt;
  Arithmetic mean = weighted(weights, true);
  mean.sum_in_float64 = sum_in_float64;
  return mean;
}

Arithmetic Arithmetic::multipliers(const std::vector<double>& factors) {
  double size = 0;
  for (const double factor : factors) size += std::abs(factor);
  Arithmetic arithmetic{.factors = factors, .sums_to_one = false};
  set_integer_factors(factors, size == 0 ? 1 : size, arithmetic);
  return arithmetic;
}

}  // namespace ckavg
