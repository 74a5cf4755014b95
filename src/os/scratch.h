#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "os/descriptor.h"

namespace ckavg {

/// An unlinked temporary file, which any thread may use. The file is in $TMPDIR or else in
/// /var/tmp, which unlike /tmp is seldom held in memory.
class Scratch {
 public:
  Scratch();

  /// Reserves `size` bytes for the caller, and returns their offset. The first call creates the
  /// file.
  uint64_t reserve(uint64_t size);

  /// Returns the free bytes on the file's disk, or 0 if that cannot be found out.
  [[nodiscard]] uint64_t free_space() const;

  void read(uint64_t offset, std::span<char> out) const;
  void write(uint64_t offset, std::string_view bytes) const;

 private:
  std::string folder_;
  std::mutex mutex_;
  Descriptor file_;
  uint64_t size_ = 0;
};

}  // namespace ckavg
