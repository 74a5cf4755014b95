#include "store/local/local_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <thread>

#include "base/fail.h"
#include "os/platform.h"
#include "store/local/disk.h"
#include "store/local/input_file.h"
#include "store/local/local_draft.h"
#include "store/local/placement.h"
#include "store/local/staging.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using local::Links;

// Makes `path` absolute. A path that is already absolute must work even if the working folder has
// been deleted.
fs::path from_root(const fs::path& path) {
  if (path.is_absolute()) return path;
  const std::optional<fs::path> here = local_working_folder();
  if (!here) fail_system("resolve", path.native(), ENOENT);
  return *here / path;
}

fs::path without_slash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

class LocalStore final : public Store {
 public:
  Status stat(const Location& path) override {
    std::optional<struct stat> found = local::examine(path, Links::keep);
    const bool is_link = found && S_ISLNK(found->st_mode);
    if (is_link) found = local::examine(path, Links::follow);
    if (!found) return {.is_link = is_link};
    return {.kind = S_ISREG(found->st_mode)   ? Status::Kind::file
                    : S_ISDIR(found->st_mode) ? Status::Kind::folder
                                              : Status::Kind::other,
            .version = local::version_of(*found),
            .identity = fmt::format("{}:{}", found->st_dev, found->st_ino),
            .is_link = is_link};
  }

  std::vector<Listed> list(const Location& folder) override { return local::list(folder); }

  Snapshot snapshot(const Location& path) override { return local::snapshot(without_slash(path)); }

  SourcePtr open(const Location& file) override { return local::open_file(file); }

  Location absolute(const Location& path) override {
    return without_slash(from_root(path).lexically_normal());
  }

  Location resolve(const Location& path) override {
    std::error_code error;
    const fs::path result = fs::weakly_canonical(from_root(path), error);
    if (error) fail_system("resolve", path.native(), error.value());
    return without_slash(result);
  }

  void check_writable(const Location& destination, Form form) override {
    local::check_writable(without_slash(destination), form);
  }

  void recover(const Location& destination) override {
    local::clear_dead_staging(local::parent_of(without_slash(destination)));
    local::clear_dead_staging(destination);
  }

  std::unique_ptr<Draft> begin(const Location& destination, Form form, bool durable) override {
    return local::begin_draft(without_slash(destination), form, durable);
  }

  // Moves the target into a staging folder first. That way nothing can change the target between
  // the last check and the deletion, and a kill cannot leave half a folder under the original name.
  bool remove(const Location& location, const Snapshot& seen) override {
    const fs::path path = without_slash(location);
    const std::optional<struct stat> status = local::examine(path, Links::keep);
    if (!status) return true;
    if (local::snapshot(path) != seen) return false;
    if (S_ISDIR(status->st_mode)) local::check_holds_no_mount(path);

    const local::Staging bin(local::parent_of(path), path);
    const fs::path moved = bin.set_aside() / path.filename();
    if (::mkdir(bin.built().c_str(), 0700) != 0 || ::mkdir(bin.set_aside().c_str(), 0700) != 0 ||
        (::rename(path.c_str(), moved.c_str()) != 0 && errno != ENOENT)) {
      fail_system("delete", path.native(), errno);
    }
    const auto is_same = [](const auto& a, const auto& b) {
      return a.first == b.first && local::is_same_but_renamed(a.second, b.second);
    };
    if (!std::ranges::equal(local::snapshot(moved), seen, is_same)) return false;
    // Removing `built()` commits the deletion. While it exists, destroying `bin` restores the
    // target.
    if (::rmdir(bin.built().c_str()) != 0) fail_system("delete", path.native(), errno);
    return true;
  }

  bool move(const Location& from, const Location& to) override {
    if (local::rename_unless_taken(from, to)) return true;
    if (errno != EEXIST) fail_system("rename", from.native(), errno);
    return false;
  }

  // The lock file is never removed, since another caller may be about to lock it.
  Lock lock(const Location& path, bool durable, const std::function<void()>& waiting) override {
    local::create_folders(local::parent_of(path), durable);
    auto file = std::make_shared<Descriptor>(Descriptor::open(path, O_RDWR | O_CREAT));
    if (!*file) fail_system("create", path.native(), errno);
    while (os::try_lock(*file) == os::Outcome::failed) {
      if (errno != EWOULDBLOCK) fail_system("lock", path.native(), errno);
      waiting();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return file;
  }
};

}  // namespace

Store& local_store() {
  static LocalStore store;
  return store;
}

std::optional<Location> local_working_folder() {
  std::error_code error;
  fs::path folder = fs::current_path(error);
  return error ? std::nullopt : std::optional(std::move(folder));
}

std::shared_ptr<const Location> make_scratch_folder(const Location& near) {
  const fs::path place =
      is_url(near) ? fs::temp_directory_path() / "" : from_root(without_slash(near));
  const fs::path folder =
      !is_url(near) && local::is_fixed_in_place(place) ? place : place.parent_path();
  local::create_folders(folder, false);
  const auto staging = std::make_shared<const local::Staging>(folder, near);
  return {staging, &staging->path()};
}

}  // namespace ckavg
