#include "commands/average/power_profile.h"

#include <cmath>
#include <utility>

#include "base/fail.h"

namespace ckavg {
namespace {

// Returns the integral of the product of two profiles, each scaled to have an integral of 1.
double inner_product(PowerProfile a, PowerProfile b) {
  if (a.step > b.step) std::swap(a, b);
  return (a.exponent + 1) * (b.exponent + 1) * std::pow(a.step / b.step, b.exponent) /
         ((a.exponent + b.exponent + 1) * b.step);
}

}  // namespace

// The exponent is the largest root of a cubic. Newton's method starts above that root, and so
// converges to it monotonically.
double exponent_of(double width) {
  const double t = 1 / (width * width);
  double g = 1 / width;
  for (int i = 0; i < 100; ++i) {
    g -= ((((g + 7) * g) + 16 - t) * g + 12 - t) / ((((3 * g) + 14) * g) + 16 - t);
  }
  return g;
}

// Solves the least-squares problem by Gaussian elimination. The matrix is positive definite, so no
// pivoting is needed.
std::vector<double> closest_mix(std::span<const PowerProfile> known, PowerProfile wanted) {
  constexpr size_t kMost = 2000;
  const size_t n = known.size();
  if (n > kMost) fail(ErrorKind::usage, "--weighting posthoc takes at most {} snapshots", kMost);
  std::vector<std::vector<double>> rows(n);
  for (size_t i = 0; i < n; ++i) {
    for (const PowerProfile& other : known) rows[i].push_back(inner_product(known[i], other));
    rows[i].push_back(inner_product(known[i], wanted));
  }
  for (size_t i = 0; i < n; ++i) {
    if (!(known[i].step > 0 && rows[i][i] > 1e-13 * inner_product(known[i], known[i]))) {
      fail(ErrorKind::selection,
           "the snapshot at step {} adds nothing to the others. Do two have the same step and "
           "width?",
           known[i].step);
    }
    for (size_t below = i + 1; below < n; ++below) {
      const double factor = rows[below][i] / rows[i][i];
      for (size_t j = i; j <= n; ++j) rows[below][j] -= factor * rows[i][j];
    }
  }
  std::vector<double> weights(n);
  for (size_t i = n; i-- > 0;) {
    double rest = rows[i][n];
    for (size_t j = i + 1; j < n; ++j) rest -= rows[i][j] * weights[j];
    weights[i] = rest / rows[i][i];
  }
  return weights;
}

}  // namespace ckavg
