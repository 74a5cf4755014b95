#include "store/local/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <list>
#include <mutex>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "os/positional.h"
#include "store/local/disk.h"

namespace ckavg::local {
namespace {

namespace fs = std::filesystem;

using SharedDescriptor = std::shared_ptr<const Descriptor>;

// Keeps only the most recently used descriptors open, since the shards of all inputs together can
// exceed the limit on open files.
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
  const size_t capacity_ = std::clamp<uint64_t>(descriptor_limit() / 2, 1, 4096);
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
  os::expect_sequential_reads(descriptor);
  return {std::make_shared<Descriptor>(std::move(descriptor)), status};
}

class InputFile final : public Source {
 public:
  InputFile(const fs::path& path, const OpenedFile& opened)
      : Source(path.string(), static_cast<uint64_t>(opened.status.st_size),
               version_of(opened.status)),
        path_(fs::absolute(path)),
        inode_(opened.status.st_ino) {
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

  [[nodiscard]] SharedDescriptor descriptor() const {
    if (auto cached = DescriptorCache::instance().find(this)) return cached;
    const OpenedFile reopened = open_regular(path_, label());
    check_same(reopened.status);
    DescriptorCache::instance().insert(this, reopened.descriptor);
    return reopened.descriptor;
  }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    const SharedDescriptor file = descriptor();
    const auto start = std::chrono::steady_clock::now();
    read_fully(file->get(), offset, out, label());
    note_wait(std::chrono::steady_clock::now() - start - std::chrono::nanoseconds(out.size() / 2));
  }

  // Updates the file's latency. `wait` is the time that a read took beyond transferring its bytes
  // at 2 GB/s. The file is slow if its last few reads all waited. One slow read proves nothing,
  // since the thread may have been preempted.
  void note_wait(std::chrono::nanoseconds wait) const {
    constexpr std::chrono::microseconds kWorthHiding(200);
    const std::scoped_lock lock(waits_mutex_);
    waits_.at(reads_++ % waits_.size()) = wait;
    const std::chrono::nanoseconds least = std::ranges::min(waits_);
    if (least >= kWorthHiding) {
      quick_reads_ = 0;
      if (!is_slow() || least < delay()) set_delay(least);
    } else if (is_slow() && ++quick_reads_ > kQuickReadsToBeFast) {
      set_delay({});
    }
  }

  void check_same(const struct stat& now) const {
    if (now.st_ino != inode_ || !is_same_but_renamed(version_of(now), version())) {
      fail(ErrorKind::io, "{} changed while it was being read. Is a trainer rewriting it?",
           quote(label()));
    }
  }

  fs::path path_;
  ino_t inode_;

  // A large read can hide its wait in the time allowed for its bytes, so a slow file counts as fast
  // again only after many quick reads.
  static constexpr int kQuickReadsToBeFast = 32;
  mutable std::mutex waits_mutex_;
  mutable std::array<std::chrono::nanoseconds, 3> waits_{};
  mutable size_t reads_ = 0;
  mutable int quick_reads_ = 0;
};

}  // namespace

SourcePtr open_file(const fs::path& path) {
  return std::make_shared<InputFile>(path, open_regular(path, path.string()));
}

std::shared_ptr<const Descriptor> descriptor_of(const Source& source) {
  const auto* file = dynamic_cast<const InputFile*>(&source);
  return file != nullptr ? file->descriptor() : nullptr;
}

}  // namespace ckavg::local
