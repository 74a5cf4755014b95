// Sums that do not overflow, made of doubles alone. A long double would not do: that type is only a
// double on some machines and has more digits on others, so outputs would differ between machines.
#pragma once

#include <cmath>

namespace ckavg {

/// A sum with the precision of a double and a larger range. The terms are scaled down by a power of
/// two, which changes none of their digits.
class WideSum {
 public:
  void add(double value, double factor = 1) { scaled_ += value * kDown * factor; }

  /// Returns false if a term was infinite or NaN.
  [[nodiscard]] bool is_finite() const { return std::isfinite(scaled_); }

  /// Returns the sum divided by `divisor`, or infinity if the quotient is beyond the range of a
  /// double.
  [[nodiscard]] double over(double divisor) const { return scaled_ / divisor / kDown; }

 private:
  static constexpr double kDown = 0x1p-80;

  double scaled_ = 0;
};

/// The Euclidean norm of finite numbers. The squares of very large and very small numbers are
/// beyond the range of a double, so large, medium and small numbers are summed separately, each at
/// its own scale.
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

  /// Returns this norm divided by `other`. The result is 0 if this norm is 0, and otherwise
  /// infinite if `other` is 0.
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

  // Returns the norm, at the scale of the largest nonzero sum. The next smaller sum may still add a
  // few digits.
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
