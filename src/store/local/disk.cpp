#include "store/local/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "base/fail.h"
#include "os/platform.h"
#include "store/local/staging.h"

namespace ckavg::local {
namespace {

namespace fs = std::filesystem;

int64_t nanoseconds(const timespec& time) { return (time.tv_sec * 1'000'000'000) + time.tv_nsec; }

void add_to_snapshot(const fs::path& path, const std::string& name, Snapshot& files) {
  const std::optional<struct stat> status = examine(path, Links::keep);
  if (!status) return;
  if (!S_ISDIR(status->st_mode)) {
    files.emplace(name, version_of(*status));
    return;
  }
  // A new volume has this folder, which only root may open.
  if (name == "lost+found" && !may_write_in(path)) return;
  try {
    for (const Listed& item : list(path)) {
      add_to_snapshot(path / item.name, name.empty() ? item.name : name + '/' + item.name, files);
    }
  } catch (const Error&) {
    if (examine(path, Links::keep)) throw;  // Ignore a folder that was just deleted.
  }
}

}  // namespace

// A disk error must not be reported as a missing file. That mistake could leave out a shard, or
// hide that an output is also an input.
std::optional<struct stat> examine(const fs::path& path, Links links) {
  struct stat status{};
  const char* name = path.c_str();
  if ((links == Links::follow ? ::stat(name, &status) : ::lstat(name, &status)) == 0) return status;
  for (const int absent : {ENOENT, ENOTDIR, ESTALE, EACCES, ELOOP, ENAMETOOLONG}) {
    if (errno == absent) return std::nullopt;
  }
  fail_system("examine", path.native(), errno);
}

// The tag includes the ctime, because a program can set a file's mtime back, but not its ctime.
Version version_of(const struct stat& status) {
  return {.size = static_cast<uint64_t>(status.st_size),
          .modified = nanoseconds(status.st_mtim),
          .tag = fmt::format("{}@{}", status.st_ino, nanoseconds(status.st_ctim)),
          .is_link = S_ISLNK(status.st_mode)};
}

std::vector<Listed> list(const fs::path& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(folder.c_str()), ::closedir);
  if (!stream) fail_system("list", folder.native(), errno);
  std::vector<Listed> items;
  while (true) {
    errno = 0;
    const dirent* entry = ::readdir(stream.get());
    if (entry == nullptr) break;
    const std::string name = entry->d_name;
    if (name == "." || name == ".." || is_staging_name(name)) continue;
    Listed item{
        .name = name, .is_link = entry->d_type == DT_LNK, .is_folder = entry->d_type == DT_DIR};
    // Some filesystems do not say what an entry is.
    if (const auto status =
            entry->d_type == DT_UNKNOWN ? examine(folder / name, Links::keep) : std::nullopt) {
      item = {
          .name = name, .is_link = S_ISLNK(status->st_mode), .is_folder = S_ISDIR(status->st_mode)};
    }
    items.push_back(std::move(item));
  }
  if (errno != 0) fail_system("list", folder.native(), errno);
  std::ranges::sort(items, {}, &Listed::name);
  return items;
}

Snapshot snapshot(const fs::path& path) {
  Snapshot files;
  add_to_snapshot(path, "", files);
  return files;
}

bool is_same_but_renamed(const Version& a, const Version& b) {
  return a.size == b.size && a.modified == b.modified;
}

fs::path parent_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : fs::path(".");
}

void create_folders(const fs::path& folder, bool durable) {
  const auto exists = [&] {
    const std::optional<struct stat> status = examine(folder, Links::follow);
    return status && S_ISDIR(status->st_mode);
  };
  if (exists()) return;
  const fs::path parent = parent_of(folder);
  if (parent != folder) create_folders(parent, durable);
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int reason = errno == EEXIST ? ENOTDIR : errno;
    if (!exists()) fail_system("create the folder", folder.native(), reason);
  }
  if (durable) flush_folder(parent);
}

void flush_folder(const fs::path& folder) {
  const Descriptor descriptor = Descriptor::open(folder, O_RDONLY | O_DIRECTORY);
  if (!descriptor && errno == EACCES) return;  // A drop folder can be written but not opened.
  // Some network and FUSE filesystems cannot flush a folder, and say so with EINVAL.
  if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL && errno != EOPNOTSUPP)) {
    fail_system("flush", folder.native(), errno);
  }
}

bool rename_unless_taken(const fs::path& from, const fs::path& to) {
  const os::Outcome outcome = os::rename_unless_taken(from, to);
  if (outcome != os::Outcome::unsupported) return outcome == os::Outcome::done;
  struct stat status{};
  if (::lstat(to.c_str(), &status) == 0) errno = EEXIST;
  return errno == ENOENT && ::rename(from.c_str(), to.c_str()) == 0;
}

bool may_write_in(const fs::path& folder) {
  return ::faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0;
}

}  // namespace ckavg::local
