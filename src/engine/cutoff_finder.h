#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/mixing.h"

namespace ckavg {

/// Finds the `kept` elements of a tensor with the largest magnitudes, without holding the tensor in
/// memory. Among equal magnitudes, the lowest indexes are kept.
///
/// This is a radix select. Without the sign, a float32's bits sort in the order of magnitude, with
/// NaN as the largest. The first pass builds a histogram of the high 16 bits, which yields the high
/// bits of the cutoff, the smallest magnitude that is kept. The second pass builds a histogram of
/// the low 16 bits of the elements that have those high bits.
class CutoffFinder {
 public:
  struct Chunk {
    uint64_t start;  ///< The index of the chunk's first element.
    std::span<const float> numbers;
  };

  /// `kept` is from 1 to the number of elements.
  explicit CutoffFinder(uint64_t kept) : left_to_keep_(kept), counts_(kBins) {}

  /// Pass every chunk to `count_high_bits`, in order, and then every chunk to `count_low_bits`.
  void count_high_bits(std::span<const float> numbers);
  void count_low_bits(std::span<const float> numbers);

  /// Returns the cutoff. If only some elements of the cutoff's magnitude are kept, calls `read`
  /// with chunk numbers to find the last kept element. For 16-bit inputs, one call nearly always
  /// suffices.
  Cutoff finish(const std::function<Chunk(uint64_t)>& read);

 private:
  static constexpr uint32_t kBins = 0x10000;

  uint32_t take_bin();

  uint64_t left_to_keep_;
  std::vector<uint64_t> counts_;
  uint32_t high_bits_ = 0;

  // For each chunk, the number of elements whose magnitude is exactly `high_bits_` (low bits of 0).
  std::vector<uint64_t> exact_high_counts_;
};

}  // namespace ckavg
