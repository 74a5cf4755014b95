// Sums that do not overflow, made of doubles alone. A long double would not do: on some machines it
// is only a double, and on others it has more digits, so each would give other bytes.
#pragma once

#include <cmath>

namespace ckavg {

/// The sum that doubles would give if their range were larger. It holds the terms scaled down by a
/// power of two, which changes none of their digits.
class WideSum {
 public:
  void add(double value, double factor = 1) { scaled_ += value * kDown * factor; }

  /// False if a term was infinite or NaN.
  [[nodiscard]] bool is_finite() const { return std::isfinite(scaled_); }

  /// Infinite if the quotient is beyond the range of a double.
  [[nodiscard]] double over(double divisor) const { return scaled_ / divisor / kDown; }

 private:
  static constexpr double kDown = 0x1p-80;

  double scaled_ = 0;
};

/// The Euclidean norm of finite numbers. The squares of very large and very small ones are beyond
/// the range of a double, so each of those kinds is scaled, and has a sum of its own.
class WideNorm {
 public:
  /// Adds the element a - b, even if that difference would overflow.
  void add_difference(double a, double b) {
    const double size = std::abs(a - b);
    if (size > 0x1p480) {
      large_ += square((a * kDown) - (b * kDown));
    } else if (size < 0x1p-480) {
      small_ += square(size / kDown);
    } else {
      medium_ += square(size);
    }
  }

  void add(double element) { add_difference(element, 0); }

  void add(const WideNorm& other) {
    large_ += other.large_;
    medium_ += other.medium_;
    small_ += other.small_;
  }

  /// 0 if this is 0, and otherwise infinite if `other` is 0.
  [[nodiscard]] double over(const WideNorm& other) const {
    const Scaled own = root();
    const Scaled others = other.root();
    if (own.value == 0) return 0;
    return std::ldexp(own.value / others.value, own.exponent - others.exponent);
  }

 private:
  static constexpr int kShift = 600;
  static constexpr double kDown = 0x1p-600;

  struct Scaled {
    double value;
    int exponent;
  };

  static double square(double x) { return x * x; }

  // The largest kind that is there decides the scale. The next may add a few digits to it.
  [[nodiscard]] Scaled root() const {
    if (large_ > 0) return {std::sqrt(large_ + (medium_ * kDown * kDown)), kShift};
    if (medium_ > 0) return {std::sqrt(medium_ + (small_ * kDown * kDown)), 0};
    return {std::sqrt(small_), -kShift};
  }

  double large_ = 0;
  double medium_ = 0;
  double small_ = 0;
};

}  // namespace ckavg
