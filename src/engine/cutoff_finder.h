#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/mixing.h"

namespace ckavg {

/// Finds which elements of a tensor are its `kept` largest in size, without holding the tensor. Of
/// equal sizes, those with the lowest indexes are kept.
///
/// The bits of a float32's size sort as the sizes do, with NaN as the largest. A first pass counts
/// the high 16 bits, which gives those bits of the last size that is kept. A second pass counts the
/// low 16 bits of the elements that have those high bits.
class CutoffFinder {
 public:
  struct Chunk {
    uint64_t start;  ///< The index of its first element.
    std::span<const float> numbers;
  };

  /// `kept` is from 1 to the number of elements.
  explicit CutoffFinder(uint64_t kept) : left_to_keep_(kept), counts_(kBins) {}

  /// Give every chunk to the first of these, in order, and then every chunk to the second.
  void count_high_bits(std::span<const float> numbers);
  void count_low_bits(std::span<const float> numbers);

  /// If only some elements of the last size are kept, this reads chunks again, by their numbers, to
  /// find the last of them. For inputs of 16 bits it nearly always reads just one.
  Cutoff finish(const std::function<Chunk(uint64_t)>& read);

 private:
  static constexpr uint32_t kBins = 0x10000;

  uint32_t take_bin();

  uint64_t left_to_keep_;
  std::vector<uint64_t> counts_;
  uint32_t high_bits_ = 0;

  // For each chunk, how many elements have those high bits, and low bits of 0.
  std::vector<uint64_t> round_sizes_;
};

}  // namespace ckavg
