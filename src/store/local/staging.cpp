// A staging folder, .ckavg-staging-XXXXXX, holds:
//
//   lock      flocked by its owner
//   new       the file or folder being built
//   old/NAME  the folder being replaced, only where the filesystem cannot swap two names

#include "store/local/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "base/fail.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = ".ckavg-staging-";

fs::path parent_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : fs::path(".");
}

// Removes a staging folder. A folder that was set aside and never replaced goes back first.
void discard(const fs::path& hidden) noexcept {
  std::error_code error;
  if (fs::exists(hidden / "new", error) && fs::exists(hidden / "old", error)) {
    for (fs::directory_iterator old(hidden / "old", error), end; !error && old != end;
         old.increment(error)) {
      const fs::path home = hidden.parent_path() / old->path().filename();
      if (::rename(old->path().c_str(), home.c_str()) != 0) return;
    }
  }
  if (error) return;  // It may hold the only copy. The next run tries again.
  fs::remove_all(hidden, error);
}

Descriptor open_lock(const fs::path& hidden) {
  return Descriptor::open(hidden / "lock", O_RDWR | O_CREAT | O_NOFOLLOW);
}

void clear_abandoned(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (!is_staging_name(entry->path().filename().native())) continue;
    struct stat status{};
    if (::lstat(entry->path().c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != ::geteuid()) {
      continue;
    }
    const Descriptor lock = open_lock(entry->path());
    if (lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) discard(entry->path());
  }
}

// False if another run took the new folder for abandoned before it was locked.
bool take_lock(const Descriptor& lock, const fs::path& hidden) {
  // A filesystem with no locks refuses the other run too, so the folder is safe there as well.
  if (!lock || (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)) return false;
  struct stat held{};
  struct stat named{};
  return ::fstat(lock.get(), &held) == 0 && ::stat((hidden / "lock").c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

Staging::Staging(const fs::path& destination, bool durable)
    : destination_(destination.has_filename() ? destination : destination.parent_path()),
      durable_(durable) {
  const fs::path parent = parent_of(destination_);
  create_folders(parent, durable);
  clear_abandoned(parent);
  for (int attempt = 1;; ++attempt) {
    std::string name = (parent / kPrefix).string() + "XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail_system("write", destination_.native(), errno);
    hidden_ = name;
    lock_ = open_lock(hidden_);
    if (take_lock(lock_, hidden_)) return;
    const int reason = errno;
    discard(hidden_);
    if (attempt == 8) fail_system("write", destination_.native(), reason);
  }
}

Staging::~Staging() {
  // NFS cannot remove a folder while a file in it is open, hence the second try.
  discard(hidden_);
  lock_ = Descriptor();
  ::rmdir(hidden_.c_str());
}

fs::path Staging::path() const { return hidden_ / "new"; }

std::unique_ptr<Sink> Staging::create(const std::string& name, uint64_t size) const {
  if (name.empty()) return file_sink(path(), destination_.string(), size, durable_);
  create_folders((path() / name).parent_path(), false);
  return file_sink(path() / name, (destination_ / name).string(), size, durable_);
}

void Staging::publish() {
  const bool folder = is_folder(path());
  if (folder && durable_) {
    flush_folder(path());
    for (const auto& entry : fs::recursive_directory_iterator(path())) {
      if (entry.is_directory() && !entry.is_symlink()) flush_folder(entry.path());
    }
  }
  struct stat old{};
  const bool exists = ::lstat(destination_.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) fail_system("replace", destination_.native(), errno);
  // What was private stays private. Some filesystems have no modes, so this may fail.
  if (exists && (folder ? S_ISDIR(old.st_mode) : S_ISREG(old.st_mode))) {
    ::chmod(path().c_str(), old.st_mode & 07777U);
  }
  if (exists && folder) {
    replace_folder();
  } else if (::rename(path().c_str(), destination_.c_str()) != 0) {
    fail_system("replace", destination_.native(), errno);
  }
  if (durable_) flush_folder(parent_of(destination_));
}

void Staging::replace_folder() {
  const char* destination = destination_.c_str();
  if (::renameat2(AT_FDCWD, path().c_str(), AT_FDCWD, destination, RENAME_EXCHANGE) == 0) return;
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) {
    fail_system("replace", destination, errno);
  }
  // Network filesystems cannot swap. If this stops between the renames, `discard` undoes the first.
  create_folders(hidden_ / "old", durable_);
  const fs::path aside = hidden_ / "old" / destination_.filename();
  if (::rename(destination, aside.c_str()) != 0 || ::rename(path().c_str(), destination) != 0) {
    fail_system("replace", destination, errno);
  }
}

void write_atomically(const fs::path& path, std::string_view bytes, bool durable) {
  Staging staging(path, durable);
  const auto sink = staging.create("", bytes.size());
  sink->write(0, bytes);
  sink->finish();
  staging.publish();
}

void create_folders(const fs::path& folder, bool durable) {
  if (is_folder(folder)) return;
  const fs::path parent = parent_of(folder);
  if (parent != folder) create_folders(parent, durable);
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int reason = errno == EEXIST ? ENOTDIR : errno;
    if (!is_folder(folder)) fail_system("create the folder", folder.native(), reason);
  }
  if (durable) flush_folder(parent);
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  create_folders(to.parent_path(), false);
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (!error) return;
  fs::copy(from, to, fs::copy_options::copy_symlinks, error);
  if (error) fail_system("copy", from.native(), error.value());
  const Descriptor copy = Descriptor::open(to, O_RDONLY | O_NOFOLLOW);
  if (copy && ::fsync(copy.get()) != 0) fail_system("flush", to.native(), errno);
}

void flush_folder(const fs::path& folder) {
  const Descriptor descriptor = Descriptor::open(folder, O_RDONLY | O_DIRECTORY);
  if (!descriptor && errno == EACCES) return;  // A drop folder can be written but not opened.
  // Some network and FUSE filesystems cannot flush a folder, and say so with EINVAL.
  if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL && errno != EOPNOTSUPP)) {
    fail_system("flush", folder.native(), errno);
  }
}

bool is_staging_name(std::string_view name) {
  return name.starts_with(kPrefix) && name.size() == kPrefix.size() + 6;
}

}  // namespace ckavg
