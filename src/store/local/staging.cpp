// A staging folder is called .ckavg-staging-OWNER-XXXXXX, and holds:
//
//   lock    a file that the folder's owner keeps locked
//   new     the file or folder that is being built
//   old/    the content that is being replaced. Cleanup restores it if `new` still exists
//   ready/  `new`, renamed once the old files are out of the way, if files are replaced one by
//           one. Cleanup moves the remaining files into place
//
// On a shared filesystem another machine may not see the lock. So OWNER is the owner's
// `os::process_token`, and a process clears a folder only if it can tell that the owner is dead.

#include "store/local/staging.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "base/fail.h"
#include "os/platform.h"
#include "store/local/disk.h"

namespace ckavg::local {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = ".ckavg-staging-";
constexpr std::string_view kRandomPart = "XXXXXX";

// Moves the entries of `from` into `to`, and returns false on failure. An entry whose name is taken
// becomes NAME.kept-N, since a file left in a hidden folder would be as good as lost.
bool restore_entries(const fs::path& from, const fs::path& to) {
  for (const Listed& item : list(from)) {
    fs::path name = to / item.name;
    for (int number = 1; !rename_unless_taken(from / item.name, name); ++number) {
      if (errno != EEXIST) return false;
      name = to / fmt::format("{}.kept-{}", item.name, number);
    }
  }
  return true;
}

void remove_tree(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder, error);
  if (error != std::errc::permission_denied) return;
  // The replaced output may have had write-protected folders.
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (fs::is_directory(entry->symlink_status(error))) ::chmod(entry->path().c_str(), 0700);
  }
  fs::remove_all(folder, error);
}

// Finishes or undoes the replacement that a staging folder was part of, and deletes the folder.
// After any failure the folder stays, as it may hold the only copy. The next run tries again.
void discard(const fs::path& hidden) noexcept {
  try {
    const auto has = [&](const char* name) { return examine(hidden / name, Links::keep); };
    if (has("ready") && !restore_entries(hidden / "ready", hidden.parent_path())) return;
    if (has("new") && has("old") && !restore_entries(hidden / "old", hidden.parent_path())) return;
    remove_tree(hidden);
  } catch (const Error&) {
    return;
  }
}

Descriptor open_lock(const fs::path& hidden) {
  return Descriptor::open(hidden / "lock", O_RDWR | O_CREAT | O_NOFOLLOW);
}

void clear_if_dead(const fs::path& hidden) {
  const std::optional<struct stat> status = examine(hidden, Links::keep);
  if (!status || !S_ISDIR(status->st_mode) || status->st_uid != ::geteuid()) return;
  const std::string rest = hidden.filename().native().substr(kPrefix.size());
  const os::Liveness owner = os::liveness_of(rest.substr(0, rest.rfind('-')));
  if (owner == os::Liveness::alive) return;
  if (owner == os::Liveness::elsewhere && !os::is_on_own_disk(hidden)) return;
  const Descriptor lock = open_lock(hidden);
  const os::Outcome locking = lock ? os::try_lock(lock) : os::Outcome::failed;
  if (locking == os::Outcome::done ||
      (locking == os::Outcome::unsupported && owner == os::Liveness::dead)) {
    discard(hidden);
  }
}

// Locks a new staging folder. Returns false if a process that cannot see this one took the folder
// for abandoned, and locked or cleared it first.
bool take_lock(const Descriptor& lock, const fs::path& hidden) {
  if (!lock || (os::try_lock(lock) == os::Outcome::failed && errno == EWOULDBLOCK)) return false;
  struct stat held{};
  struct stat named{};
  return ::fstat(lock.get(), &held) == 0 && ::stat((hidden / "lock").c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

Staging::Staging(const fs::path& folder, const fs::path& destination) {
  const fs::path pattern =
      folder / fmt::format("{}{}-{}", kPrefix, os::process_token(), kRandomPart);
  for (int attempt = 1;; ++attempt) {
    std::string name = pattern;
    if (::mkdtemp(name.data()) == nullptr) fail_system("write", destination.native(), errno);
    path_ = name;
    lock_ = open_lock(path_);
    if (take_lock(lock_, path_)) return;
    const int reason = errno;
    discard(path_);
    if (attempt == 8) fail_system("write", destination.native(), reason);
  }
}

Staging::~Staging() {
  // NFS cannot remove a folder while a file in it is open, hence the second try.
  discard(path_);
  lock_ = Descriptor();
  ::rmdir(path_.c_str());
}

fs::path Staging::built() const { return path_ / "new"; }
fs::path Staging::set_aside() const { return path_ / "old"; }
fs::path Staging::ready() const { return path_ / "ready"; }

bool Staging::move_out(const fs::path& subfolder) const {
  return std::ranges::all_of(list(subfolder), [&](const Listed& item) {
    return rename_unless_taken(subfolder / item.name, path_.parent_path() / item.name);
  });
}

void clear_dead_staging(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (is_staging_name(entry->path().filename().native())) clear_if_dead(entry->path());
  }
}

bool is_staging_name(std::string_view name) {
  return name.starts_with(kPrefix) && name.size() >= kPrefix.size() + kRandomPart.size();
}

}  // namespace ckavg::local
