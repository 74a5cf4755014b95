#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <utility>

namespace ckavg {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  /// Opens `path` with O_CLOEXEC. On failure the result is empty and errno says why.
  static Descriptor open(const std::filesystem::path& path, int flags, mode_t mode = 0666);

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  /// Closes the descriptor, and returns false on failure. Writers must check the result, since a
  /// network filesystem may report a failed write only on closing.
  [[nodiscard]] bool close();

 private:
  int number_ = -1;
};

/// Returns how many descriptors this process may have open.
uint64_t descriptor_limit();

}  // namespace ckavg
