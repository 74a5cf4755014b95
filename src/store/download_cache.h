// Keeps downloaded bytes on the local disk, for work that reads a remote file more than once.
//
// The bytes are in pages of one unnamed temporary file, which disappears with the process however
// that ends. A full cache admits nothing more and evicts nothing. A search reads its inputs in a
// cycle, so evicting the oldest bytes would always evict the bytes that are needed next.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/byte_ranges.h"
#include "store/version.h"

namespace ckavg {

class CachePages;

/// The cached bytes of one version of one file. Any thread may call any method.
class CachedFile {
 public:
  CachedFile(std::shared_ptr<CachePages> pages, Version version)
      : pages_(std::move(pages)), version_(std::move(version)) {}
  CachedFile(const CachedFile&) = delete;
  CachedFile& operator=(const CachedFile&) = delete;
  ~CachedFile();

  [[nodiscard]] const Version& version() const { return version_; }

  /// Fills the parts of `out` that are cached. Returns stretches that cover `out`, in which
  /// `is_inside` marks the filled parts.
  std::vector<ByteRanges::Stretch> read(uint64_t offset, std::span<char> out);

  /// Stores as many of `bytes` as there is room for.
  void store(uint64_t offset, std::string_view bytes);

 private:
  std::optional<uint64_t> place_of(uint64_t offset);

  std::shared_ptr<CachePages> pages_;
  Version version_;
  std::mutex mutex_;
  ByteRanges stored_;
  std::unordered_map<uint64_t, uint64_t> places_;  // Each page's offset in the temporary file.
};

class DownloadCache {
 public:
  /// Which of the bytes that are read the cache keeps.
  enum class Keeps : uint8_t {
    everything,
    all_but_copies,  ///< Not what an output only copies, such as an optimizer's state.
    only_rereads,    ///< Only the ranges that are passed to `Source::expect_rereads`.
  };

  /// `room` is in bytes. The default is half of the free space in the temporary folder.
  DownloadCache(Keeps keeps, std::optional<uint64_t> room);

  [[nodiscard]] Keeps keeps() const { return keeps_; }

  /// Returns the cached bytes of this version of the file at `url`, and drops any other version's.
  /// Returns null if the server gave the version no tag, since a change could then go unseen.
  std::weak_ptr<CachedFile> find(const std::string& url, const Version& version);

  /// Drops each file whose URL is not needed, which makes room for others.
  void keep_only(const std::function<bool(const std::string& url)>& is_needed);

 private:
  Keeps keeps_;
  std::shared_ptr<CachePages> pages_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<CachedFile>> files_;
};

}  // namespace ckavg
