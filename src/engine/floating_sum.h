// Extends the sum kernels to every floating dtype, by converting the dtypes that the kernels do not
// accept.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>

#include "base/buffer.h"
#include "engine/convert.h"
#include "engine/kernels.h"

namespace ckavg {

/// `Number` is float or double. Counts are of real components. Each thread needs its own
/// FloatingSum.
template <typename Number>
class FloatingSum {
 public:
  static constexpr bool kNarrow = std::is_same_v<Number, float>;
  static constexpr DType kDType = kNarrow ? DType::float32 : DType::float64;

  explicit FloatingSum(const SumKernels<Number>& kernels) : kernels_(kernels) {}

  explicit FloatingSum(const Kernels& kernels) {
    if constexpr (kNarrow) {
      kernels_ = kernels.narrow;
    } else {
      kernels_ = kernels.wide;
    }
  }

  /// Like `add`, for a dtype that `is_direct`. Returns what `SumKernels::add` returns.
  bool add_directly(std::span<Number> sum, std::span<const Term<Number>> terms, DType dtype,
                    bool first, const Byproducts<Number>& also) {
    return kernels_.add(sum.data(), terms, dtype, sum.size(), first, also);
  }

  void add(std::span<Number> sum, std::span<const Term<Number>> terms, DType dtype, bool first) {
    if (is_direct(dtype)) {
      add_directly(sum, terms, dtype, first, {});
      return;
    }
    const std::span<Number> converted = converted_.take<Number>(sum.size());
    for (const Term<Number>& term : terms) {
      decode(dtype, term.elements, converted);
      const Term<Number> direct{reinterpret_cast<const char*>(converted.data()), term.factor};
      add_directly(sum, {&direct, 1}, kDType, std::exchange(first, false), {});
    }
  }

  /// Writes `sum / divisor` to `out`. Returns false if a result is NaN, or beyond the range of
  /// `dtype`.
  bool divide(std::span<const Number> sum, double divisor, DType dtype, char* out) {
    const auto by = static_cast<Number>(divisor);
    if (is_direct(dtype)) {
      return kernels_.divide(out, sum.data(), dtype, sum.size(), by, limit(dtype));
    }
    const std::span<Number> means = converted_.take<Number>(sum.size());
    const bool fits = kernels_.divide(reinterpret_cast<char*>(means.data()), sum.data(), kDType,
                                      sum.size(), by, limit(dtype));
    encode(dtype, std::span<const Number>(means), out);
    return fits;
  }

  static Number limit(DType dtype) {
    return static_cast<Number>(
        std::min<double>(largest_finite(dtype), std::numeric_limits<Number>::max()));
  }

  /// Returns whether the kernels take `dtype` as it is.
  static bool is_direct(DType dtype) {
    return dtype == kDType || (kNarrow && (dtype == DType::float16 || dtype == DType::bfloat16));
  }

 private:
  SumKernels<Number> kernels_{};
  Buffer converted_;
};

}  // namespace ckavg
