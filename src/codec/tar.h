// Tar archives. Each member is a header of 512 bytes, and then its data, padded to the same:
//
//     0   the name, 100 bytes
//   124   the size, 12 bytes: in octal or, after a byte 0x80, in big-endian binary
//   148   the sum of the header's bytes, in octal
//   156   the type: '0' for a file. 'x' and 'L' hold a long name or size for the next member
//   257   "ustar"
//   345   the start of the name, if it needs more room
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "store/source.h"

namespace ckavg::tar {

constexpr uint64_t kBlock = 512;

struct Member {
  std::string name;    ///< With no "./" in front.
  uint64_t start = 0;  ///< Of the first header that is about it.
  uint64_t offset = 0;
  uint64_t size = 0;

  /// Where the next member starts.
  [[nodiscard]] uint64_t end() const { return offset + ((size + kBlock - 1) / kBlock * kBlock); }
};

bool is_tar(std::string_view head);

/// The next file from `start` on. Empty at the end of the archive.
std::optional<Member> read_member(const Source& archive, uint64_t start);

/// The one header that the member needs if its data is replaced by `size` bytes.
std::string header_for(const Source& archive, const Member& member, uint64_t size);

}  // namespace ckavg::tar
