// The vector loops. They take pointers and lengths, and know nothing of files or threads.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// For a sum held as `Sum`. The other side may have the dtype of `Sum` or, if that is float,
/// float16 or bfloat16. Every instruction set gives the same bits for every number.
template <typename Sum>
struct SumKernels {
  /// sum += factor * in, or sum = factor * in if it is the `first`.
  void (*add)(Sum* sum, const char* in, DType dtype, size_t count, Sum factor, bool first);

  /// out = sum / divisor, rounded to nearest even. False if one is NaN or larger than `limit`.
  bool (*divide)(char* out, const Sum* sum, DType dtype, size_t count, Sum divisor, Sum limit);
};

struct Kernels {
  std::string_view name;
  SumKernels<float> narrow;
  SumKernels<double> wide;
};

/// Those that this machine can run, slowest first.
std::vector<const Kernels*> available_kernels();

/// The ones that $CKAVG_KERNEL names, or else the fastest.
const Kernels& chosen_kernels();

}  // namespace ckavg
