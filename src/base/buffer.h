#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <span>

namespace ckavg {

/// Working memory that is reused from chunk to chunk, aligned to a cache line.
class Buffer {
 public:
  /// Returns room for `count` elements. The buffer's earlier contents are not kept.
  template <typename Element = char>
  std::span<Element> take(size_t count) {
    const size_t bytes = count * sizeof(Element);
    if (bytes > capacity_) {
      memory_.reset(::operator new(bytes, kAlignment));
      capacity_ = bytes;
    }
    return {static_cast<Element*>(memory_.get()), count};
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };

  std::unique_ptr<void, Release> memory_;
  size_t capacity_ = 0;
};

}  // namespace ckavg
