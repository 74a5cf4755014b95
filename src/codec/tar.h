// Tar archives. Each member is a header of 512 bytes, then its data, padded to a multiple of 512.
// The header's fields, by offset:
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
  uint64_t start = 0;  ///< The offset of the member's first header, counting extended headers.
  uint64_t offset = 0;
  uint64_t size = 0;

  /// Returns the offset at which the next member starts.
  [[nodiscard]] uint64_t end() const { return offset + ((size + kBlock - 1) / kBlock * kBlock); }
};

bool is_tar(std::string_view head);

/// Returns the first regular file at or after offset `start`, or nullopt at the end of the archive.
std::optional<Member> read_member(const Source& archive, uint64_t start);

/// Returns a copy of the member's own header with the size changed to `size`. Extended headers are
/// not included.
std::string header_for(const Source& archive, const Member& member, uint64_t size);

}  // namespace ckavg::tar
