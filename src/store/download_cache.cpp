#include "store/download_cache.h"

#include <algorithm>

#include "ckavg/error.h"
#include "os/scratch.h"

namespace ckavg {

// Hands out the pages of the temporary file, and takes them back for reuse.
class CachePages {
 public:
  static constexpr uint64_t kSize = uint64_t{64} << 10U;

  explicit CachePages(std::optional<uint64_t> room) : unused_room_(room) {}

  Scratch file;

  // Returns the offset of a free page, or nullopt if the cache is full.
  std::optional<uint64_t> take() {
    const std::scoped_lock lock(mutex_);
    if (!returned_.empty()) {
      const uint64_t page = returned_.back();
      returned_.pop_back();
      return page;
    }
    if (!unused_room_) unused_room_ = file.free_space() / 2;
    if (*unused_room_ < kSize) return std::nullopt;
    *unused_room_ -= kSize;
    return file.reserve(kSize);
  }

  void give_back(uint64_t page) {
    const std::scoped_lock lock(mutex_);
    returned_.push_back(page);
  }

  void stop_growing() {
    const std::scoped_lock lock(mutex_);
    unused_room_ = 0;
  }

 private:
  std::mutex mutex_;
  std::optional<uint64_t> unused_room_;
  std::vector<uint64_t> returned_;
};

namespace {

uint64_t rest_of_page(uint64_t offset) { return CachePages::kSize - (offset % CachePages::kSize); }

}  // namespace

CachedFile::~CachedFile() {
  for (const auto& [number, page] : places_) pages_->give_back(page);
}

// Returns where the byte at `offset` belongs in the temporary file. Takes a page if need be.
std::optional<uint64_t> CachedFile::place_of(uint64_t offset) {
  const std::scoped_lock lock(mutex_);
  auto known = places_.find(offset / CachePages::kSize);
  if (known == places_.end()) {
    const std::optional<uint64_t> page = pages_->take();
    if (!page) return std::nullopt;
    known = places_.emplace(offset / CachePages::kSize, *page).first;
  }
  return known->second + (offset % CachePages::kSize);
}

std::vector<ByteRanges::Stretch> CachedFile::read(uint64_t offset, std::span<char> out) {
  std::unique_lock lock(mutex_);
  std::vector<ByteRanges::Stretch> stretches = stored_.split(offset, out.size());
  lock.unlock();
  for (const auto& [start, size, is_stored] : stretches) {
    for (uint64_t at = start; is_stored && at < start + size;) {
      const uint64_t count = std::min(rest_of_page(at), start + size - at);
      pages_->file.read(place_of(at).value(), out.subspan(at - offset, count));
      at += count;
    }
  }
  return stretches;
}

void CachedFile::store(uint64_t offset, std::string_view bytes) try {
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, rest_of_page(offset));
    if (const std::optional<uint64_t> place = place_of(offset)) {
      pages_->file.write(*place, part);
      const std::scoped_lock lock(mutex_);
      stored_.add(offset, part.size());
    }
    offset += part.size();
    bytes.remove_prefix(part.size());
  }
} catch (const Error& error) {
  // A full or unwritable disk costs only speed, since the bytes can be downloaded again.
  if (error.kind() != ErrorKind::io) throw;
  pages_->stop_growing();
}

DownloadCache::DownloadCache(Keeps keeps, std::optional<uint64_t> room)
    : keeps_(keeps), pages_(std::make_shared<CachePages>(room)) {}

std::weak_ptr<CachedFile> DownloadCache::find(const std::string& url, const Version& version) {
  if (version.tag.empty()) return {};
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<CachedFile>& file = files_[url];
  if (!file || file->version() != version) file = std::make_shared<CachedFile>(pages_, version);
  return file;
}

void DownloadCache::keep_only(const std::function<bool(const std::string&)>& is_needed) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(files_, [&](const auto& item) { return !is_needed(item.first); });
}

}  // namespace ckavg
