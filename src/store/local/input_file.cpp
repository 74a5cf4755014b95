#include "store/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "os/descriptor.h"
#include "os/positional.h"
#include "store/record.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using SharedDescriptor = std::shared_ptr<const Descriptor>;

// Keeps the most recently used descriptors open, since inputs times shards can pass the limit.
class DescriptorCache {
 public:
  static DescriptorCache& instance() {
    static DescriptorCache cache;
    return cache;
  }

  SharedDescriptor find(const Source* owner) {
    const std::scoped_lock lock(mutex_);
    const auto found = positions_.find(owner);
    if (found == positions_.end()) return nullptr;
    by_use_.splice(by_use_.begin(), by_use_, found->second);
    return found->second->second;
  }

  void insert(const Source* owner, SharedDescriptor descriptor) {
    const std::scoped_lock lock(mutex_);
    if (positions_.contains(owner)) return;
    by_use_.emplace_front(owner, std::move(descriptor));
    positions_[owner] = by_use_.begin();
    if (by_use_.size() > capacity_) {
      positions_.erase(by_use_.back().first);
      by_use_.pop_back();
    }
  }

  void erase(const Source* owner) {
    const std::scoped_lock lock(mutex_);
    if (const auto position = positions_.extract(owner)) by_use_.erase(position.mapped());
  }

 private:
  using Entries = std::list<std::pair<const Source*, SharedDescriptor>>;

  // Half of the limit, which leaves the rest to the outputs and to the calling program.
  static size_t default_capacity() {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    return std::clamp<rlim_t>(limit.rlim_cur / 2, 1, 4096);
  }

  const size_t capacity_ = default_capacity();
  std::mutex mutex_;
  Entries by_use_;
  std::unordered_map<const Source*, Entries::iterator> positions_;
};

struct OpenedFile {
  SharedDescriptor descriptor;
  struct stat status{};
};

OpenedFile open_regular(const fs::path& path, const std::string& label) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor descriptor = Descriptor::open(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (!descriptor || ::fstat(descriptor.get(), &status) != 0) fail_system("open", label, errno);
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorKind::io, "cannot read {}: it is {}", quote(label),
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device, and a file is needed");
  }
  ::posix_fadvise(descriptor.get(), 0, 0, POSIX_FADV_SEQUENTIAL);  // It widens the read-ahead.
  return {std::make_shared<Descriptor>(std::move(descriptor)), status};
}

class InputFile final : public Source {
 public:
  InputFile(const fs::path& path, const OpenedFile& opened)
      : Source(path.string(), static_cast<uint64_t>(opened.status.st_size)),
        path_(fs::absolute(path)),
        status_(opened.status) {
    DescriptorCache::instance().insert(this, opened.descriptor);
  }
  ~InputFile() override { DescriptorCache::instance().erase(this); }

  void check_unchanged() const override {
    struct stat now{};
    if (::fstat(descriptor()->get(), &now) != 0) fail_system("read", label(), errno);
    check_same(now);
  }

  void check_in_place() const override {
    struct stat now{};
    if (::stat(path_.c_str(), &now) != 0) fail_system("read", label(), errno);
    check_same(now);
  }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    read_fully(descriptor()->get(), offset, out, label());
  }

  [[nodiscard]] SharedDescriptor descriptor() const {
    if (auto cached = DescriptorCache::instance().find(this)) return cached;
    const OpenedFile reopened = open_regular(path_, label());
    check_same(reopened.status);
    DescriptorCache::instance().insert(this, reopened.descriptor);
    return reopened.descriptor;
  }

  void check_same(const struct stat& now) const {
    if (now.st_ino != status_.st_ino || now.st_size != status_.st_size ||
        now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec) {
      fail(ErrorKind::io, "{} changed while it was being read. Is a trainer rewriting it?",
           quote(label()));
    }
  }

  fs::path path_;
  struct stat status_;
};

// A failing disk is not an absent file. Taking it for one could leave out a shard, or miss that an
// output is an input.
std::optional<struct stat> status_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0) return status;
  for (const int absent : {ENOENT, ENOTDIR, ESTALE, EACCES, ELOOP, ENAMETOOLONG}) {
    if (errno == absent) return std::nullopt;
  }
  fail_system("examine", path.native(), errno);
}

// An absolute path must work even if the working folder has been deleted.
fs::path from_root(const fs::path& path) {
  return path.is_absolute() ? path : fs::current_path() / path;
}

}  // namespace

SourcePtr open_input(const fs::path& path) {
  return std::make_shared<InputFile>(path, open_regular(path, path.string()));
}

std::string read_small_file(const fs::path& path, const Limit& limit) {
  return whole_record(open_input(path))->read(limit);
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) fail_system("list", folder.native(), error.value());
  std::ranges::sort(names);
  return names;
}

bool is_folder(const fs::path& path) {
  const auto status = status_of(path);
  return status && S_ISDIR(status->st_mode);
}

bool is_file(const fs::path& path) {
  const auto status = status_of(path);
  return status && S_ISREG(status->st_mode);
}

bool same_file(const fs::path& a, const fs::path& b) {
  const auto first = status_of(a);
  const auto second = status_of(b);
  return first && second && first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

int64_t modified_time(const fs::path& path) {
  const auto status = status_of(path);
  return status ? (status->st_mtim.tv_sec * 1'000'000'000) + status->st_mtim.tv_nsec : 0;
}

FileId file_id(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail_system("open", path.native(), errno);
  return {status.st_dev, status.st_ino};
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path result = fs::weakly_canonical(from_root(path), error);
  if (error) fail_system("resolve", path.native(), error.value());
  return result.has_filename() ? result : result.parent_path();
}

fs::path absolute_normal(const fs::path& path) {
  const fs::path whole = from_root(path).lexically_normal();
  return whole.has_filename() ? whole : whole.parent_path();
}

std::string base_name(const fs::path& path) {
  const bool is_plain = path.has_filename() && path.filename() != "." && path.filename() != "..";
  return (is_plain ? path : absolute_normal(path)).filename().string();
}

bool is_within(const fs::path& path, const fs::path& folder) {
  const fs::path inner = resolved(path);
  const fs::path outer = resolved(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

}  // namespace ckavg
