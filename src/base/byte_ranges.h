#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace ckavg {

/// A set of byte offsets, such as the parts of a file that have been downloaded. Not thread-safe.
class ByteRanges {
 public:
  /// A range that is either wholly in the set or wholly outside it.
  struct Stretch {
    uint64_t offset;
    uint64_t size;
    bool is_inside;
  };

  void add(uint64_t offset, uint64_t size);

  /// Returns whether every byte of a range is in the set. True for an empty range.
  [[nodiscard]] bool covers(uint64_t offset, uint64_t size) const;

  /// Cuts a range wherever it enters or leaves the set, and returns the stretches in order.
  [[nodiscard]] std::vector<Stretch> split(uint64_t offset, uint64_t size) const;

 private:
  std::map<uint64_t, uint64_t> ends_;  // Each range's end, by its start. No two ranges touch.
};

}  // namespace ckavg
