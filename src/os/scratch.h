#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "os/descriptor.h"

namespace ckavg {

/// A nameless file in $TMPDIR or else /var/tmp, which unlike /tmp is seldom held in memory. Any
/// thread may use it.
class Scratch {
 public:
  Scratch();

  /// Gives the offset of that many bytes, which are the caller's. The first call makes the file.
  uint64_t reserve(uint64_t size);

  void read(uint64_t offset, std::span<char> out) const;
  void write(uint64_t offset, std::string_view bytes) const;

 private:
  std::string folder_;
  std::mutex mutex_;
  Descriptor file_;
  uint64_t size_ = 0;
};

}  // namespace ckavg
