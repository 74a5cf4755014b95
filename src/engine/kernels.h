// The vector loops. They take pointers and lengths, and know nothing of files or threads.
#pragma once

#include <cstddef>
#include <cstdint>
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

/// The product of two matrices, of which the right one is stored in panels. A panel has
/// `MergeKernels::panel_width` columns for each place along the rank.
struct Product {
  const float* left;  ///< In row-major order.
  const float* panels;
  size_t rows;
  size_t rank;
};

/// Decides whether DARE keeps an element, from the element's index alone.
struct Dice {
  uint64_t key;
  uint32_t first;  ///< The low bits of the first element's index. They must not wrap round.
  uint32_t odds;   ///< The chance of keeping an element, in 2^24ths.
};

/// Loops over float32. Every instruction set gives the same bits here too.
struct MergeKernels {
  size_t panel_width;

  /// Adds `count` of the product's columns, from `first`, to the rows of `out`.
  void (*add_product)(float* out, size_t row_stride, const Product& product, size_t first,
                      size_t count);

  /// Widens the elements and, unless `base` is null, subtracts it as `subtract` does.
  void (*from_bfloat16)(float* out, const char* in, const float* base, size_t count);

  /// Rounds to nearest even. False if an element is NaN or too large, and `out` is then of no use.
  bool (*to_bfloat16)(char* out, const float* in, size_t count);

  /// x -= base. Equal elements give 0, even if they are infinite.
  void (*subtract)(float* x, const float* base, size_t count);

  /// `dot` and `sum_of_sizes` sum a few terms at a time in float32, and those sums in float64.
  double (*dot)(const float* a, const float* b, size_t count);
  double (*sum_of_sizes)(const float* x, size_t count);

  /// The two `keep` loops multiply the elements that they keep by `factor`, and set the others to
  /// 0.
  void (*keep_from)(float* x, size_t count, uint32_t least_bits, float factor);
  void (*keep_at_random)(float* x, size_t count, const Dice& dice, float factor);

  /// Sums the weighted terms that have the sign of their total. With `normalize`, divides by the
  /// sum of those terms' weights.
  void (*elect)(float* out, std::span<const Term<float>> terms, size_t count, bool normalize);
};

struct Kernels {
  std::string_view name;
  SumKernels<float> narrow;
  SumKernels<double> wide;

  /// Quicker than `narrow`, for when the inputs and the output all are bfloat16. The sum's elements
  /// are in an order of their own, and where `divide` is false, what it wrote is of no use.
  SumKernels<float> bfloat16;

  MergeKernels merge;
};

/// Those that this machine can run, slowest first.
std::vector<const Kernels*> available_kernels();

/// The ones that $CKAVG_KERNEL names, or else the fastest.
const Kernels& chosen_kernels();

}  // namespace ckavg
