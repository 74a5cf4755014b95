// A filesystem has no "replace if unchanged". So a commit first moves the old content into a hidden
// staging folder, then compares that content with what the caller saw, and puts it back if they
// differ.

#include "store/local/local_draft.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "store/files.h"
#include "store/local/disk.h"
#include "store/local/file_sink.h"
#include "store/local/placement.h"
#include "store/local/staging.h"

namespace ckavg::local {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

void link_or_copy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (!error) return;
  fs::copy(from, to, fs::copy_options::copy_symlinks, error);
  if (error) fail_system("copy", from.native(), error.value());
  const Descriptor copy = Descriptor::open(to, O_RDONLY | O_NOFOLLOW);
  if (copy && ::fsync(copy.get()) != 0) fail_system("flush", to.native(), errno);
}

fs::path folder_to_stage_in(const fs::path& destination, bool is_in_place, bool durable) {
  if (is_in_place) return destination;
  create_folders(parent_of(destination), durable);
  return parent_of(destination);
}

class LocalDraft final : public Draft {
 public:
  LocalDraft(fs::path destination, Form form, bool durable)
      : destination_(std::move(destination)),
        form_(form),
        durable_(durable),
        is_in_place_(form == Form::folder && is_fixed_in_place(destination_)),
        staging_(std::make_unique<Staging>(folder_to_stage_in(destination_, is_in_place_, durable),
                                           destination_)) {
    if (form == Form::folder) make_folder(staging_->built());
  }

  std::unique_ptr<Sink> create(const std::string& name, uint64_t size) override {
    return file_sink(enter(name, size), file_in(destination_, name), size, durable_);
  }

  void adopt(const std::string& name, const Location& file) override {
    link_or_copy(file, enter(name, status_of(file).version.size));
  }

  bool commit(const Snapshot& seen, const Names& kept) override {
    if (!is_as_seen(snapshot(destination_), seen, kept)) return false;
    const std::optional<struct stat> old = examine(destination_, Links::keep);
    for (const std::string& name : kept) link_or_copy(destination_ / name, prepare_path_for(name));
    if (old) take_group_and_mode(*old);
    if (durable_) std::ranges::for_each(folders_, flush_folder);
    check_complete();

    const bool is_done = !old           ? take_free_name()
                         : is_in_place_ ? replace_files(seen, kept)
                                        : replace_whole(seen, kept);
    if (is_done && durable_) flush_folder(staging_->path().parent_path());
    if (is_done) return true;
    for (const std::string& name : kept) ::unlink((staging_->built() / name).c_str());
    return false;
  }

 private:
  [[noreturn]] void fail_to_replace() const {
    fail_system("replace", destination_.native(), errno);
  }

  // Creates `folder` but never its parents. If the staging folder was deleted, its files are gone
  // too, and the draft must fail.
  void make_folder(const fs::path& folder) {
    if (folders_.contains(folder)) return;
    if (::mkdir(folder.c_str(), 0777) != 0) fail_system("write", destination_.native(), errno);
    folders_.insert(folder);
  }

  fs::path prepare_path_for(const std::string& name) {
    fs::path folder = staging_->built();
    for (const fs::path& part : fs::path(name).parent_path()) make_folder(folder /= part);
    return file_in(staging_->built(), name);
  }

  fs::path enter(const std::string& name, uint64_t size) {
    const std::scoped_lock lock(mutex_);
    sizes_[name] = size;
    return prepare_path_for(name);
  }

  void check_complete() const {
    for (const auto& [name, size] : sizes_) {
      const std::optional<struct stat> status =
          examine(file_in(staging_->built(), name), Links::keep);
      if (status && std::cmp_equal(status->st_size, size)) continue;
      fail(ErrorKind::io,
           "cannot write {}: something removed or truncated its temporary copy in {}",
           quote(file_in(destination_, name).native()), quote(staging_->path().native()));
    }
  }

  // Copies the old output's group and mode, so that a private output stays private and a shared one
  // stays shared. Failures are ignored, since some filesystems have neither groups nor modes.
  void take_group_and_mode(const struct stat& old) const {
    if (!(form_ == Form::folder ? S_ISDIR(old.st_mode) : S_ISREG(old.st_mode))) return;
    const auto take_group = [&](const fs::path& path) {
      return ::lchown(path.c_str(), static_cast<uid_t>(-1), old.st_gid) == 0;
    };
    for (const auto& [name, size] : sizes_) take_group(file_in(staging_->built(), name));
    for (const fs::path& folder : folders_) take_group(folder);
    if (is_in_place_) return;
    mode_t mode = old.st_mode & 07777U;
    // Only a member of a group may assign it. If that fails, the output keeps the user's group,
    // which must get no more access than "others" have.
    if (!take_group(staging_->built())) mode &= ~mode_t{S_IRWXG} | ((mode & S_IRWXO) << 3U);
    ::chmod(staging_->built().c_str(), mode);
  }

  // Whether the old content, which was moved to `old`, matches `seen`. `ours` is where the draft is
  // at this point. A kept file may have changed, provided that the draft holds a hard link to it.
  static bool was_as_seen(const fs::path& old, const fs::path& ours, const Snapshot& seen,
                          const Names& kept) {
    const std::set<std::string_view> is_kept(kept.begin(), kept.end());
    return std::ranges::equal(snapshot(old), seen, [&](const auto& now, const auto& before) {
      const std::string& name = now.first;
      return name == before.first &&
             (is_same_but_renamed(now.second, before.second) ||
              (is_kept.contains(name) && same_file(old / name, ours / name)));
    });
  }

  [[nodiscard]] bool take_free_name() const {
    if (rename_unless_taken(staging_->built(), destination_)) return true;
    if (errno != EEXIST && errno != ENOTEMPTY) fail_to_replace();
    return false;
  }

  bool replace_whole(const Snapshot& seen, const Names& kept) {
    const os::Outcome swapping = os::swap_names(staging_->built(), destination_);
    if (swapping == os::Outcome::unsupported) return replace_without_swap(seen, kept);
    if (swapping == os::Outcome::failed && errno == ENOENT) return false;
    if (swapping == os::Outcome::failed && errno == EXDEV && form_ == Form::folder) {
      move_staging_inside();
      return replace_files(seen, kept);
    }
    if (swapping == os::Outcome::failed) fail_to_replace();
    const auto swap_back = [&] {
      if (os::swap_names(staging_->built(), destination_) != os::Outcome::done) fail_to_replace();
    };
    try {
      if (was_as_seen(staging_->built(), destination_, seen, kept)) return true;
    } catch (const Error&) {
      swap_back();
      throw;
    }
    swap_back();
    return false;
  }

  // Moves the staging folder into the destination, so that files can be replaced one by one. A
  // folder that came with a container's image cannot be renamed, and only trying reveals that.
  void move_staging_inside() {
    auto inside = std::make_unique<Staging>(destination_, destination_);
    if (::rename(staging_->built().c_str(), inside->built().c_str()) != 0) fail_to_replace();
    std::set<fs::path> moved;
    for (const fs::path& folder : folders_)
      moved.insert(inside->path() / folder.lexically_relative(staging_->path()));
    folders_ = std::move(moved);
    staging_ = std::move(inside);
    is_in_place_ = true;
  }

  // Replaces the destination on a filesystem with no atomic swap, such as NFS. A single file is
  // renamed over, so that its name never disappears. A change to that file since the check at the
  // start of `commit` goes unnoticed.
  bool replace_without_swap(const Snapshot& seen, const Names& kept) {
    if (form_ == Form::folder) {
      const fs::path old = staging_->set_aside() / destination_.filename();
      set_aside(destination_);
      if (!was_as_seen(old, staging_->built(), seen, kept)) return put_back();
    }
    if (::rename(staging_->built().c_str(), destination_.c_str()) != 0) fail_to_replace();
    return true;
  }

  // Replaces a folder's entries one by one. All the old files leave before any new one arrives, so
  // the folder never holds a mix.
  bool replace_files(const Snapshot& seen, const Names& kept) {
    make_folder(staging_->set_aside());
    for (const Listed& item : list(destination_)) {
      if (item.name != "lost+found") set_aside(destination_ / item.name);
    }
    if (!was_as_seen(staging_->set_aside(), staging_->built(), seen, kept)) return put_back();
    if (::rename(staging_->built().c_str(), staging_->ready().c_str()) != 0 ||
        !staging_->move_out(staging_->ready())) {
      fail_to_replace();
    }
    return true;
  }

  void set_aside(const fs::path& path) {
    make_folder(staging_->set_aside());
    const fs::path aside = staging_->set_aside() / path.filename();
    if (::rename(path.c_str(), aside.c_str()) != 0) fail_to_replace();
  }

  [[nodiscard]] bool put_back() const {
    if (!staging_->move_out(staging_->set_aside())) fail_to_replace();
    return false;
  }

  fs::path destination_;
  Form form_;
  bool durable_;
  bool is_in_place_;
  std::unique_ptr<Staging> staging_;
  std::mutex mutex_;
  std::map<std::string, uint64_t> sizes_;
  std::set<fs::path> folders_;
};

}  // namespace

std::unique_ptr<Draft> begin_draft(const fs::path& destination, Form form, bool durable) {
  return std::make_unique<LocalDraft>(destination, form, durable);
}

}  // namespace ckavg::local
