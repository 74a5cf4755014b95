#pragma once

#include <cstdint>
#include <span>

namespace ckavg {

/// A range of addresses, of any size, in which only the parts that are claimed count as memory.
class SparseMemory {
 public:
  explicit SparseMemory(uint64_t size);
  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;
  ~SparseMemory();

  /// All the addresses. Touching a byte that is not claimed is a segmentation fault.
  [[nodiscard]] std::span<const char> bytes() const { return bytes_; }

  /// Makes these bytes usable.
  std::span<char> claim(uint64_t offset, uint64_t size);

  /// Frees the memory of the bytes before `end`, which must not be used again.
  void discard_before(uint64_t end);

 private:
  std::span<char> bytes_;
  uint64_t discarded_ = 0;
};

}  // namespace ckavg
