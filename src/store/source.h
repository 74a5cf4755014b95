#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "store/version.h"

namespace ckavg {

class Block;
class DownloadCache;

/// Bytes that are read by position, from any number of threads.
class Source {
 public:
  Source(std::string label, uint64_t size, Version version = {})
      : label_(std::move(label)), size_(size), version_(std::move(version)) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() { set_delay({}); }

  /// The source's name in messages. For a file, this is the path as the user gave it.
  [[nodiscard]] const std::string& label() const { return label_; }
  [[nodiscard]] uint64_t size() const { return size_; }

  /// The version that the underlying file had when it was opened.
  [[nodiscard]] const Version& version() const { return version_; }

  /// Fills all of `out`, or throws.
  void read(uint64_t offset, std::span<char> out) const;
  [[nodiscard]] std::string read(uint64_t offset, uint64_t count) const;

  /// Throws unless the range lies within the source.
  void check_range(uint64_t offset, uint64_t count) const;

  /// Throws if the bytes may have changed since the source was opened.
  virtual void check_unchanged() const {}

  /// Throws if the file's path no longer leads to the file that was opened. If several files all
  /// pass this check after the last is opened, they existed together, and are not a mix from before
  /// and after their folder was replaced.
  virtual void check_in_place() const {}

  /// The latency of a read, before its first byte arrives. Zero if too short to be worth
  /// prefetching.
  [[nodiscard]] std::chrono::nanoseconds delay() const { return delay_; }
  [[nodiscard]] bool is_slow() const { return delay() > std::chrono::nanoseconds(0); }

  /// Whether any open source is slow. If none is, callers can skip planning their reads.
  static bool any_is_slow();

  /// Whether a read costs as much as all the bytes before it, unless it follows the previous read.
  /// That is so for compressed data.
  [[nodiscard]] virtual bool is_sequential() const { return false; }

  // The next two methods are hints for a remote file's cache. Do not call them during any read.

  /// Says that a range will be read several times. A file that has no cache yet uses `cache`.
  virtual void expect_rereads(uint64_t /*offset*/, uint64_t /*size*/,
                              DownloadCache& /*cache*/) const {}

  /// Says that a range will be read only in order to copy it to an output.
  virtual void expect_copy(uint64_t /*offset*/, uint64_t /*size*/) const {}

 protected:
  void set_delay(std::chrono::nanoseconds delay) const;

 private:
  friend class Block;
  friend class Fetch;

  virtual void read_within_bounds(uint64_t offset, std::span<char> out) const = 0;

  /// Returns the prefetched block that holds the byte at `offset`, or null.
  [[nodiscard]] std::shared_ptr<Block> block_at(uint64_t offset) const;

  std::string label_;
  uint64_t size_;
  Version version_;
  mutable std::atomic<std::chrono::nanoseconds> delay_{};
  mutable std::mutex mutex_;
  mutable std::multimap<uint64_t, std::shared_ptr<Block>> blocks_;  // Keyed by offset.
};

using SourcePtr = std::shared_ptr<const Source>;

/// A source that owns its bytes.
SourcePtr source_from_bytes(std::string label, std::string bytes);

/// A source over memory that `owner` keeps alive.
SourcePtr source_from_memory(std::string label, std::string_view bytes,
                             std::shared_ptr<const void> owner);

}  // namespace ckavg
