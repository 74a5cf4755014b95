// The loops of MergeKernels. Only kernels_vec.cpp includes this file, so that LibTorch's vector
// headers are parsed once for each instruction set. The note on flattening there applies here too.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "engine/kernels.h"

namespace ckavg::merge_loops {
// Each instruction set needs its own copy of these functions.
namespace {  // NOLINT(cert-dcl59-cpp, google-build-namespaces, misc-anonymous-namespace-in-header)

using Floats = at::vec::Vectorized<float>;
using Words = at::vec::Vectorized<int32_t>;

constexpr size_t kLanes = Floats::size();
constexpr size_t kPanelWidth = 2 * kLanes;

// Stores `compute(load, i)` at `out + i` for each vector of elements. `load(from)` returns the
// vector at `from + i`, and reads nothing past `count`.
template <typename Compute>
void for_each_vector(float* out, size_t count, const Compute& compute) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    compute([i](const float* from) { return Floats::loadu(from + i); }, i).store(out + i);
  }
  if (i == count) return;
  const auto rest = static_cast<int>(count - i);
  compute([i, rest](const float* from) { return Floats::loadu(from + i, rest); }, i)
      .store(out + i, rest);
}

// Adds columns `from` to `to` of one panel to `kRows` rows. `out` points to column `from`. Four
// rows have eight sums, which is enough to keep two adders busy.
template <size_t kRows>
void add_panel(float* out, size_t row_stride, const float* left, const float* panel, size_t rank,
               size_t from, size_t to) {
  std::array<Floats, kRows> low;
  std::array<Floats, kRows> high;
  low.fill(Floats(0));
  high.fill(Floats(0));
  for (size_t k = 0; k < rank; ++k, panel += kPanelWidth) {
    const Floats right_low = Floats::loadu(panel);
    const Floats right_high = Floats::loadu(panel + kLanes);
#pragma GCC unroll 4
    for (size_t row = 0; row < kRows; ++row) {
      const Floats factor(left[(row * rank) + k]);
      low[row] = low[row] + factor * right_low;
      high[row] = high[row] + factor * right_high;
    }
  }
#pragma GCC unroll 4
  for (size_t row = 0; row < kRows; ++row, out += row_stride) {
    if (to - from == kPanelWidth) {
      (Floats::loadu(out) + low[row]).store(out);
      (Floats::loadu(out + kLanes) + high[row]).store(out + kLanes);
      continue;
    }
    std::array<float, kPanelWidth> sums{};
    low[row].store(sums.data());
    high[row].store(sums.data() + kLanes);
    for (size_t i = from; i < to; ++i) out[i - from] += sums[i];
  }
}

// Adds columns `first` to `end` to `kRows` rows, from `row`. `out` points to column `first`.
template <size_t kRows>
void add_rows(float* out, size_t row_stride, const Product& product, size_t row, size_t first,
              size_t end) {
  for (size_t column = first; column < end;) {
    const size_t start = column - (column % kPanelWidth);
    const size_t stop = std::min(end, start + kPanelWidth);
    add_panel<kRows>(out + (row * row_stride) + (column - first), row_stride,
                     product.left + (row * product.rank), product.panels + (start * product.rank),
                     product.rank, column - start, stop - start);
    column = stop;
  }
}

[[gnu::flatten]] inline void add_product(float* out, size_t row_stride, const Product& product,
                                         size_t first, size_t count) {
  // The panels of a tile stay in a core's cache while all the rows use them.
  constexpr size_t kTile = 256;
  constexpr size_t kBlock = 4;
  for (size_t start = first; start < first + count;) {
    const size_t end = std::min(first + count, start - (start % kTile) + kTile);
    float* tile = out + (start - first);
    size_t row = 0;
    for (; row + kBlock <= product.rows; row += kBlock)
      add_rows<kBlock>(tile, row_stride, product, row, start, end);
    if (product.rows - row == 3) add_rows<3>(tile, row_stride, product, row, start, end);
    if (product.rows - row == 2) add_rows<2>(tile, row_stride, product, row, start, end);
    if (product.rows - row == 1) add_rows<1>(tile, row_stride, product, row, start, end);
    start = end;
  }
}

[[gnu::flatten]] inline void subtract(float* x, const float* base, size_t count) {
  for_each_vector(x, count, [&](const auto& load, size_t /*i*/) {
    return Floats::blendv(load(x) - load(base), Floats(0), load(x) == load(base));
  });
}

// at::vec's conversions of bfloat16 spend most of their time on shuffles and on NaN. The compiler
// vectorises these plain loops better.
inline float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

[[gnu::flatten]] inline void from_bfloat16(float* __restrict out, const char* in,
                                           const float* __restrict base, size_t count) {
  const auto* __restrict bits = reinterpret_cast<const uint16_t*>(in);
  if (base == nullptr) {
    for (size_t i = 0; i < count; ++i) out[i] = widened(bits[i]);
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const float x = widened(bits[i]);
    const uint32_t mask = x == base[i] ? 0U : ~0U;
    out[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(x - base[i]) & mask);
  }
}

[[gnu::flatten]] inline bool to_bfloat16(char* out, const float* __restrict in, size_t count) {
  constexpr uint32_t kLargest = 0x7f7f0000;
  auto* __restrict halves = reinterpret_cast<uint16_t*>(out);
  uint32_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(in[i]);
    largest = std::max(largest, bits & 0x7fffffffU);
    halves[i] = static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
  }
  return largest <= kLargest;
}

// Element i goes to sum i % 32 whatever the width of a vector, so the bits do not depend on the
// instruction set. Each of those sums takes eight terms in float32, and is then added in float64.
template <typename TermAt>
double sum_in_lanes(size_t count, const TermAt& term_at) {
  constexpr size_t kSums = 32;
  constexpr size_t kTerms = 8;
  std::array<double, kSums> sums{};
  size_t i = 0;
  for (; i + (kSums * kTerms) <= count; i += kSums * kTerms) {
    std::array<float, kSums>
        block;  // NOLINT(cppcoreguidelines-pro-type-member-init): it is filled next.
    for (size_t lane = 0; lane < kSums; lane += kLanes) {
      Floats sum(0);
      for (size_t term = 0; term < kTerms; ++term) {
        const size_t at = i + (term * kSums) + lane;
        sum = sum + term_at([at](const float* from) { return Floats::loadu(from + at); });
      }
      sum.store(&block[lane]);
    }
    for (size_t lane = 0; lane < kSums; ++lane) sums[lane] += block[lane];
  }
  double total = 0;
  for (const double sum : sums) total += sum;
  for (; i < count; ++i) total += term_at([i](const float* from) { return double{from[i]}; });
  return total;
}

[[gnu::flatten]] inline double dot(const float* a, const float* b, size_t count) {
  return sum_in_lanes(count, [&](const auto& load) { return load(a) * load(b); });
}

inline double absolute_value(double x) { return std::abs(x); }
inline Floats absolute_value(const Floats& x) { return x.abs(); }

[[gnu::flatten]] inline double sum_of_magnitudes(const float* x, size_t count) {
  return sum_in_lanes(count, [&](const auto& load) { return absolute_value(load(x)); });
}

inline Words as_words(uint32_t bits) { return {static_cast<int32_t>(bits)}; }

[[gnu::flatten]] inline void keep_from(float* x, size_t count, uint32_t least_bits, float factor) {
  const Words below = as_words(least_bits - 1);
  for_each_vector(x, count, [&](const auto& load, size_t /*i*/) {
    const Words is_kept = (at::vec::cast<int32_t>(load(x)) & Words(0x7fffffff)) > below;
    return (load(x) * Floats(factor)) & at::vec::cast<float>(is_kept);
  });
}

// The finaliser of MurmurHash3, in which each bit of the input changes half the bits of the result.
// The portable vectors of at::vec multiply signed integers, which must not overflow, so this
// function works on one unsigned word and the compiler vectorises its caller.
inline uint32_t murmur3_mix(uint32_t word) {
  word = (word ^ (word >> 16U)) * 0x85ebca6bU;
  word = (word ^ (word >> 13U)) * 0xc2b2ae35U;
  return word ^ (word >> 16U);
}

[[gnu::flatten]] inline void keep_at_random(float* x, size_t count, const RandomDrop& drop,
                                            float factor) {
  const auto low = static_cast<uint32_t>(drop.key);
  const auto high = static_cast<uint32_t>(drop.key >> 32U);
  const auto odds = static_cast<int32_t>(drop.odds);
  uint32_t index = drop.first;
  for (float& number : std::span(x, count)) {
    const auto roll = static_cast<int32_t>(murmur3_mix(murmur3_mix(index++ ^ low) + high) >> 8U);
    const auto mask = static_cast<uint32_t>((roll - odds) >> 31);  // All ones if kept.
    number = std::bit_cast<float>(std::bit_cast<uint32_t>(number * factor) & mask);
  }
}

[[gnu::flatten]] inline void elect(float* out, std::span<const Term<float>> terms, size_t count,
                                   bool normalize) {
  const Floats zero(0);
  for_each_vector(out, count, [&](const auto& load, size_t /*i*/) {
    const auto vote_of = [&](const Term<float>& term) {
      return load(reinterpret_cast<const float*>(term.elements)) * Floats(term.factor);
    };
    Floats total = zero;
    for (const Term<float>& term : terms) total = total + vote_of(term);
    const Floats is_plus = total >= zero;
    // A total that is NaN elects no sign, and would otherwise vanish from the result.
    Floats sum = total * zero;
    Floats weights = zero;
    for (const Term<float>& term : terms) {
      const Floats vote = vote_of(term);
      const Floats agrees = Floats::blendv(vote<zero, vote> zero, is_plus);
      sum = sum + (vote & agrees);
      weights = weights + (Floats(term.factor) & agrees);
    }
    return normalize ? sum / Floats::blendv(weights, Floats(1), weights == zero) : sum;
  });
}

constexpr MergeKernels kTable = {kPanelWidth,    add_product, from_bfloat16,     to_bfloat16,
                                 subtract,       dot,         sum_of_magnitudes, keep_from,
                                 keep_at_random, elect};

}  // namespace
}  // namespace ckavg::merge_loops
