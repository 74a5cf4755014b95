#include <fcntl.h>
#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/checksum.h"
#include "base/text.h"
#include "os/platform.h"

namespace ckavg::os {
namespace {

namespace fs = std::filesystem;

Descriptor closed_on_exec(int number) {
  if (number >= 0) ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}

}  // namespace

Outcome swap_names(const fs::path& /*a*/, const fs::path& /*b*/) { return Outcome::unsupported; }

Outcome rename_unless_taken(const fs::path& /*from*/, const fs::path& /*to*/) {
  return Outcome::unsupported;
}

// An fcntl lock excludes other processes, but not other threads of this process.
Outcome try_lock(const Descriptor& file) {
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (::fcntl(file.get(), F_SETLK, &whole) == 0) return Outcome::done;
  if (errno != EACCES && errno != EAGAIN && errno != EINTR) return Outcome::unsupported;
  errno = EWOULDBLOCK;
  return Outcome::failed;
}

// Does not use posix_fallocate, which writes the whole file an extra time if the filesystem cannot
// reserve space.
Outcome reserve_space(const Descriptor& /*file*/, uint64_t /*size*/) {
  return Outcome::unsupported;
}

Outcome share_blocks(const Descriptor& /*from*/, uint64_t /*from_offset*/, const Descriptor& /*to*/,
                     uint64_t /*to_offset*/, uint64_t /*size*/) {
  return Outcome::unsupported;
}

void start_write_back(const Descriptor& /*file*/, uint64_t /*offset*/, uint64_t /*size*/) {}

void expect_sequential_reads(const Descriptor& /*file*/) {}

Descriptor open_unnamed_file(const std::string& folder) {
  std::string name = folder + "/ckavg-XXXXXX";
  Descriptor file = closed_on_exec(::mkstemp(name.data()));
  if (file) ::unlink(name.c_str());
  return file;
}

std::array<Descriptor, 2> open_pipe() {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) return {};
  return {closed_on_exec(ends[0]), closed_on_exec(ends[1])};
}

unsigned usable_cores() { return std::thread::hardware_concurrency(); }

std::vector<fs::path> mount_points() { return {}; }

bool is_on_own_disk(const fs::path& /*folder*/) { return false; }

// The token has the form HOSTNAME_CRC-PID.
std::string process_token() {
  utsname system{};
  ::uname(&system);
  return fmt::format("{:08x}-{}", checksum(Crc::crc32c, system.nodename), ::getpid());
}

Liveness liveness_of(std::string_view token) {
  const std::vector<std::string> theirs = split(token, '-');
  if (theirs.size() != 2 || theirs[0] != split(process_token(), '-')[0]) return Liveness::elsewhere;
  const auto process = static_cast<pid_t>(parse_integer(theirs[1]).value_or(0));
  return process > 0 && ::kill(process, 0) != 0 && errno == ESRCH ? Liveness::dead
                                                                  : Liveness::alive;
}

}  // namespace ckavg::os
