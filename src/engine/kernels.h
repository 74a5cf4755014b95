// The vector loops. The loops take pointers and lengths, and know nothing of files or threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "model/dtype.h"

namespace ckavg {

/// One input's elements, and their multiplier.
template <typename Number>
struct Term {
  const char* elements;
  Number factor;

  /// The bytes that this term gives to `Byproducts::overlay`, or null if the term gives none. They
  /// should lie close to `elements`, so that they are already in the cache.
  const char* overlaid = nullptr;
};

/// Optional work for `SumKernels::add`. Its loop mostly waits for the terms to arrive from the
/// outer caches, so this work costs far less there than in a pass of its own.
template <typename Number>
struct Byproducts {
  /// If not null, receives the exclusive-or of the terms' `overlaid` bytes, for a JointChecksum.
  char* overlay = nullptr;

  /// If not null, receives what `SumKernels::divide` would make of the new sum, in the terms'
  /// dtype. The contents of `sum` are then invalid.
  char* quotient = nullptr;
  Number divisor = 1;
  Number limit = 0;
};

/// Fills `overlay[start]` up to `overlay[end]` as Byproducts describes. This is for short ranges.
template <typename Number>
void overlay_bytes(std::span<const Term<Number>> terms, size_t start, size_t end, char* overlay) {
  for (size_t i = start; i < end; ++i) overlay[i] = 0;
  for (const Term<Number>& term : terms) {
    const char* bytes = term.overlaid;
    if (bytes == nullptr) continue;
    for (size_t i = start; i < end; ++i) overlay[i] = static_cast<char>(overlay[i] ^ bytes[i]);
  }
}

/// Kernels for a sum that is accumulated as `Number`. The inputs and the output may have the dtype
/// of `Number` or, if `Number` is float, float16 or bfloat16. Every instruction set produces the
/// same bits for every number.
template <typename Number>
struct SumKernels {
  /// Adds the terms to `sum` in order. If `first` is set, the old contents of `sum` are ignored.
  /// Passing several terms at once keeps the sum in registers between terms. Returns false if
  /// there is a quotient for which `divide` would return false.
  bool (*add)(Number* sum, std::span<const Term<Number>> terms, DType dtype, size_t count,
              bool first, Byproducts<Number> also);

  /// out = sum / divisor, rounded to nearest even. Returns false if any result is NaN or has a
  /// magnitude above `limit`.
  bool (*divide)(char* out, const Number* sum, DType dtype, size_t count, Number divisor,
                 Number limit);
};

/// The operands of a matrix product. The right matrix is stored in panels: vertical strips of
/// `MergeKernels::panel_width` columns, each with one row per index along the rank.
struct Product {
  const float* left;  ///< In row-major order.
  const float* panels;
  size_t rows;
  size_t rank;
};

/// Decides whether DARE keeps an element, from the element's index alone.
struct RandomDrop {
  uint64_t key;
  uint32_t first;  ///< The low bits of the first element's index, which must not wrap in one call.
  uint32_t odds;   ///< The chance of keeping an element, in units of 2^-24.
};

/// Loops over float32. Every instruction set produces the same bits.
struct MergeKernels {
  size_t panel_width;

  /// Adds `count` of the product's columns, from `first`, to the rows of `out`.
  void (*add_product)(float* out, size_t row_stride, const Product& product, size_t first,
                      size_t count);

  /// Converts the elements to float32. If `base` is not null, also subtracts `base` as `subtract`
  /// does.
  void (*from_bfloat16)(float* out, const char* in, const float* base, size_t count);

  /// Rounds to nearest even. Returns false if an element is NaN or too large, and the contents of
  /// `out` are then invalid.
  bool (*to_bfloat16)(char* out, const float* in, size_t count);

  /// x -= base. Equal elements give 0, even if they are infinite.
  void (*subtract)(float* x, const float* base, size_t count);

  /// `dot` and `sum_of_magnitudes` sum a few terms at a time in float32, and those sums in float64.
  double (*dot)(const float* a, const float* b, size_t count);
  double (*sum_of_magnitudes)(const float* x, size_t count);

  /// The two `keep` loops multiply the kept elements by `factor`, and set the others to 0.
  /// `keep_from` keeps an element if its bits, without the sign, are at least `least_bits`.
  void (*keep_from)(float* x, size_t count, uint32_t least_bits, float factor);
  void (*keep_at_random)(float* x, size_t count, const RandomDrop& drop, float factor);

  /// Elects a sign, as TIES does: for each element, sums only the weighted terms whose sign matches
  /// the total of all terms. With `normalize`, divides by the sum of those terms' weights.
  void (*elect)(float* out, std::span<const Term<float>> terms, size_t count, bool normalize);
};

struct Kernels {
  std::string_view name;
  SumKernels<float> narrow;
  SumKernels<double> wide;

  /// Faster than `narrow`, but only if the inputs and the output are all bfloat16. The accumulator
  /// holds its elements in a permuted order. If `divide` returns false, its output is invalid.
  SumKernels<float> bfloat16;

  MergeKernels merge;
};

/// Returns the kernel tables that the CPU can run, slowest first.
std::vector<const Kernels*> available_kernels();

/// Returns the kernel table that $CKAVG_KERNEL names, or else the fastest available.
const Kernels& chosen_kernels();

}  // namespace ckavg
