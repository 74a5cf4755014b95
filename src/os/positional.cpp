#include "os/positional.h"

#include <unistd.h>

#include <cerrno>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

void read_fully(int descriptor, uint64_t offset, std::span<char> out, std::string_view label) {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_system("read", label, errno);
    if (count == 0) {
      fail(ErrorKind::io, "{} was truncated while it was being read. Is a trainer rewriting it?",
           quote(label));
    }
    offset += static_cast<uint64_t>(count);
    out = out.subspan(static_cast<size_t>(count));
  }
}

void write_fully(int descriptor, uint64_t offset, std::string_view bytes, std::string_view label) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_system("write", label, count < 0 ? errno : ENOSPC);
    offset += static_cast<uint64_t>(count);
    bytes.remove_prefix(static_cast<size_t>(count));
  }
}

}  // namespace ckavg
