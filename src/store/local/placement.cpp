#include "store/local/placement.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "store/files.h"
#include "store/local/disk.h"

namespace ckavg::local {
namespace {

namespace fs = std::filesystem;

// Returns the errno that renaming or replacing the existing `path` would fail with, or 0 if none.
int obstacle_to_renaming(const fs::path& path, const struct stat& status) {
  const fs::path place = place_of(path);
  const std::optional<struct stat> parent = examine(place.parent_path(), Links::follow);
  const bool has_own_device = S_ISDIR(status.st_mode) && parent && parent->st_dev != status.st_dev;
  if (has_own_device || std::ranges::count(os::mount_points(), place) > 0) return EBUSY;
  if (!may_write_in(place.parent_path())) return errno;
  // In a sticky folder such as /tmp, only the owner of the entry or of the folder may rename.
  const uid_t user = ::geteuid();
  const bool is_sticky = parent && (parent->st_mode & S_ISVTX) != 0;
  return is_sticky && user != 0 && user != status.st_uid && user != parent->st_uid ? EPERM : 0;
}

void check_can_be_made(const fs::path& destination) {
  struct stat status{};
  fs::path existing = destination;
  while (::lstat(existing.c_str(), &status) != 0) {
    if (errno != ENOENT || existing == ".") fail_system("write", destination.native(), errno);
    existing = parent_of(existing);
  }
  if (!may_write_in(existing)) fail_system("write", destination.native(), errno);
}

void check_can_be_emptied(const fs::path& folder) {
  if (!may_write_in(folder)) fail_system("replace", folder.native(), errno);
  for (const Listed& item : list(folder)) {
    if (item.is_folder && item.name != "lost+found") check_can_be_emptied(folder / item.name);
  }
}

}  // namespace

bool is_fixed_in_place(const fs::path& folder) {
  const std::optional<struct stat> status = examine(folder, Links::keep);
  return status && S_ISDIR(status->st_mode) && obstacle_to_renaming(folder, *status) != 0;
}

void check_holds_no_mount(const fs::path& folder) {
  const fs::path place = place_of(folder);
  for (const fs::path& point : os::mount_points()) {
    if (point == place || !starts_with(point, place)) continue;
    fail(ErrorKind::io, "cannot replace or delete {}: another filesystem is mounted at {}",
         quote(folder.native()), quote(point.native()));
  }
}

void check_writable(const fs::path& destination, Form form) {
  const std::optional<struct stat> status = examine(destination, Links::keep);
  if (!status) {
    check_can_be_made(destination);
  } else if (S_ISDIR(status->st_mode) && form == Form::folder) {
    check_holds_no_mount(destination);
    check_can_be_emptied(destination);
  } else if (const int obstacle = obstacle_to_renaming(destination, *status); obstacle == EBUSY) {
    fail(ErrorKind::io, "cannot replace {}: it is a mount point. Mount the folder that holds it",
         quote(destination.native()));
  } else if (obstacle != 0) {
    fail_system("replace", destination.native(), obstacle);
  }
}

}  // namespace ckavg::local
