#include <fcntl.h>
#include <fmt/format.h>
#include <linux/fs.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/checksum.h"
#include "base/text.h"
#include "os/platform.h"

namespace ckavg::os {
namespace {

namespace fs = std::filesystem;

Outcome rename_with(const fs::path& from, const fs::path& to, unsigned flags) {
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags) == 0) return Outcome::done;
  return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP ? Outcome::unsupported
                                                                   : Outcome::failed;
}

std::string first_line(const std::string& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// Returns a process's start time, or "" if the process has ended. Process IDs are reused, but an ID
// and a start time together are unique.
std::string start_of(const std::string& process) {
  const std::string line = first_line("/proc/" + process + "/stat");
  // The fields follow the program's name, which is in brackets and may hold anything.
  const std::vector<std::string> fields = split(line.substr(line.rfind(')') + 1), ' ');
  constexpr size_t kState = 1;
  constexpr size_t kStart = 20;
  return fields.size() > kStart && fields[kState] != "Z" ? fields[kStart] : "";
}

// Decodes the octal escapes in a path from mountinfo, where the kernel writes a space as \040.
std::string without_escapes(const std::string& text) {
  const std::vector<std::string> parts = split(text, '\\');
  std::string plain = parts.front();
  for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
    plain += static_cast<char>(std::stoi(part->substr(0, 3), nullptr, 8)) + part->substr(3);
  }
  return plain;
}

}  // namespace

Outcome swap_names(const fs::path& a, const fs::path& b) {
  return rename_with(a, b, RENAME_EXCHANGE);
}

Outcome rename_unless_taken(const fs::path& from, const fs::path& to) {
  return rename_with(from, to, RENAME_NOREPLACE);
}

Outcome try_lock(const Descriptor& file) {
  if (::flock(file.get(), LOCK_EX | LOCK_NB) == 0) return Outcome::done;
  if (errno == EINTR) errno = EWOULDBLOCK;
  return errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP ? Outcome::unsupported
                                                                   : Outcome::failed;
}

Outcome reserve_space(const Descriptor& file, uint64_t size) {
  if (::fallocate(file.get(), 0, 0, static_cast<off_t>(size)) == 0) return Outcome::done;
  return errno == ENOSPC || errno == EFBIG || errno == EDQUOT ? Outcome::failed
                                                              : Outcome::unsupported;
}

Outcome share_blocks(const Descriptor& from, uint64_t from_offset, const Descriptor& to,
                     uint64_t to_offset, uint64_t size) {
  const file_clone_range range{.src_fd = from.get(),
                               .src_offset = from_offset,
                               .src_length = size,
                               .dest_offset = to_offset};
  return ::ioctl(to.get(), FICLONERANGE, &range) == 0 ? Outcome::done : Outcome::unsupported;
}

void start_write_back(const Descriptor& file, uint64_t offset, uint64_t size) {
  ::sync_file_range(file.get(), static_cast<off_t>(offset), static_cast<off_t>(size),
                    SYNC_FILE_RANGE_WRITE);
}

void expect_sequential_reads(const Descriptor& file) {
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);  // It widens the read-ahead.
}

Descriptor open_unnamed_file(const std::string& folder) {
  std::string name = folder + "/ckavg-XXXXXX";
  Descriptor file(::mkostemp(name.data(), O_CLOEXEC));
  if (file) ::unlink(name.c_str());
  return file;
}

std::array<Descriptor, 2> open_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

unsigned usable_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return std::thread::hardware_concurrency();
  }
  return static_cast<unsigned>(CPU_COUNT(&allowed));
}

std::vector<fs::path> mount_points() {
  constexpr size_t kMountPoint = 4;
  std::vector<fs::path> points;
  std::ifstream table("/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() > kMountPoint) points.emplace_back(without_escapes(fields[kMountPoint]));
  }
  return points;
}

bool is_on_own_disk(const fs::path& folder) {
  // ext2 to ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
  constexpr auto kTypes = std::to_array<uint32_t>(
      {0xef53, 0x58465342, 0x9123683e, 0x2fc12fc1, 0xf2f52010, 0x01021994, 0x794c7630});
  struct statfs about{};
  return ::statfs(folder.c_str(), &about) == 0 &&
         std::ranges::count(kTypes, static_cast<uint32_t>(about.f_type)) > 0;
}

// The token has the form BOOT_ID_CRC-PID_NAMESPACE-PID-START_TIME.
std::string process_token() {
  const std::string boot = first_line("/proc/sys/kernel/random/boot_id");
  const std::string start = start_of("self");
  struct stat space{};
  if (boot.empty() || start.empty() || ::stat("/proc/self/ns/pid", &space) != 0) return "unknown";
  return fmt::format("{:08x}-{}-{}-{}", checksum(Crc::crc32c, boot), space.st_ino, ::getpid(),
                     start);
}

Liveness liveness_of(std::string_view token) {
  const std::vector<std::string> theirs = split(token, '-');
  const std::vector<std::string> ours = split(process_token(), '-');
  if (theirs.size() != 4 || theirs[0] != ours[0]) return Liveness::elsewhere;
  if (theirs[1] != ours[1]) return Liveness::out_of_sight;
  return start_of(theirs[2]) == theirs[3] ? Liveness::alive : Liveness::dead;
}

}  // namespace ckavg::os
