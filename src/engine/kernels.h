// The vector loops. They take pointers and lengths, and know nothing of files or threads.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// One input's elements, and what to multiply them by.
template <typename Number>
struct Term {
  const char* elements;
  Number factor;
};

/// For a sum held as `Number`. The other side may have the dtype of `Number` or, if that is float,
/// float16 or bfloat16. Every instruction set gives the same bits for every number.
template <typename Number>
struct SumKernels {
  /// Adds the terms to `sum` one after another or, if they are the `first`, to nothing. Taking
  /// several at once keeps the sum in registers between them.
  void (*add)(Number* sum, std::span<const Term<Number>> terms, DType dtype, size_t count,
              bool first);

  /// out = sum / divisor, rounded to nearest even. False if one is NaN or larger than `limit`.
  bool (*divide)(char* out, const Number* sum, DType dtype, size_t count, Number divisor,
                 Number limit);
};

struct Kernels {
  std::string_view name;
  SumKernels<float> narrow;
  SumKernels<double> wide;

  /// Quicker than `narrow`, for when the inputs and the output all are bfloat16. The sum's elements
  /// are in an order of their own, and where `divide` is false, what it wrote is of no use.
  SumKernels<float> bfloat16;
};

/// Those that this machine can run, slowest first.
std::vector<const Kernels*> available_kernels();

/// The ones that $CKAVG_KERNEL names, or else the fastest.
const Kernels& chosen_kernels();

}  // namespace ckavg
