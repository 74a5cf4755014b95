// Reads a log from start to end through a small buffer, since a log may be gigabytes long.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "store/source.h"

namespace ckavg::logs {

/// A line or an event that is longer than this holds an image or the like, and is skipped.
constexpr uint64_t kLongestRecord = uint64_t{1} << 20U;

class ByteStream {
 public:
  explicit ByteStream(SourcePtr source) : source_(std::move(source)) {}

  [[nodiscard]] uint64_t position() const { return position_; }
  [[nodiscard]] uint64_t remaining() const { return source_->size() - position_; }

  /// Returns at least the next `count` bytes, or all that remain, without advancing. The view is
  /// valid until the next call.
  std::string_view peek(uint64_t count);

  /// `count` must not exceed `remaining()`. Bytes that are not in the buffer yet are never read.
  void skip(uint64_t count) { position_ += count; }

 private:
  SourcePtr source_;
  std::string buffer_;
  uint64_t buffer_start_ = 0;
  uint64_t position_ = 0;
};

/// Reads lines of text in UTF-8, or in UTF-16 with a byte-order mark. Lines may end in LF, CRLF or
/// CR.
class LineStream {
 public:
  explicit LineStream(const SourcePtr& source);

  /// Returns the next line without its terminator, or nullopt at the end. A line longer than
  /// `kLongestRecord` is returned as empty. The view is valid until the next call.
  std::optional<std::string_view> next();

  /// Returns the number of the line that `next` last returned, counted from 1.
  [[nodiscard]] uint64_t line_number() const { return line_number_; }
  [[nodiscard]] uint64_t position() const { return bytes_.position(); }

 private:
  ByteStream bytes_;
  uint64_t line_number_ = 0;
};

}  // namespace ckavg::logs
