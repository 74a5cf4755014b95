#include "engine/cutoff_finder.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/fail.h"

namespace ckavg {
namespace {

uint32_t magnitude_bits(float number) { return std::bit_cast<uint32_t>(number) & 0x7fffffffU; }

[[noreturn]] void fail_input_changed() {
  fail(ErrorKind::io, "an input changed while it was being read");
}

}  // namespace

void CutoffFinder::count_high_bits(std::span<const float> numbers) {
  for (const float number : numbers) ++counts_[magnitude_bits(number) >> 16U];
}

// Returns the bin that holds the last element to keep, and subtracts the counts of all higher bins
// from `left_to_keep_`.
uint32_t CutoffFinder::take_bin() {
  for (uint32_t bin = kBins; bin-- > 0; left_to_keep_ -= counts_[bin]) {
    if (counts_[bin] >= left_to_keep_) return bin;
  }
  fail_input_changed();
}

void CutoffFinder::count_low_bits(std::span<const float> numbers) {
  if (exact_high_counts_.empty()) {
    high_bits_ = take_bin() << 16U;
    std::ranges::fill(counts_, 0);
  }
  const uint64_t before = counts_[0];
  const uint32_t high_bits = high_bits_;
  for (const float number : numbers) {
    const uint32_t low_bits = magnitude_bits(number) - high_bits;
    if (low_bits < kBins) ++counts_[low_bits];
  }
  exact_high_counts_.push_back(counts_[0] - before);
}

Cutoff CutoffFinder::finish(const std::function<Chunk(uint64_t)>& read) {
  const uint32_t low_bits = take_bin();
  const uint32_t bits = high_bits_ | low_bits;
  // If the cutoff is 0, keeping more elements of that magnitude changes nothing.
  if (counts_[low_bits] == left_to_keep_ || bits == 0)
    return {bits, std::numeric_limits<uint64_t>::max()};
  for (uint64_t chunk = 0; chunk < exact_high_counts_.size(); ++chunk) {
    if (low_bits == 0 && exact_high_counts_[chunk] < left_to_keep_) {
      left_to_keep_ -= exact_high_counts_[chunk];
      continue;
    }
    const auto [start, numbers] = read(chunk);
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (magnitude_bits(numbers[i]) == bits && --left_to_keep_ == 0) return {bits, start + i + 1};
    }
  }
  fail_input_changed();
}

}  // namespace ckavg
