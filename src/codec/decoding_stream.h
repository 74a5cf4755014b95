#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/buffer.h"
#include "codec/decoder.h"
#include "store/record.h"

namespace ckavg {

/// One pass over a compressed record, from its start. Not thread-safe.
///
/// The stream keeps the last bytes that it had to skip, because the thread that is to read them may
/// merely have been overtaken.
class DecodingStream {
 public:
  /// `stored` must outlive the stream, and decode to exactly `size` bytes.
  DecodingStream(const Record& stored, Compression compression, uint64_t size);

  /// How many bytes have been decoded.
  [[nodiscard]] uint64_t position() const { return position_; }

  /// Decodes the next bytes into `out`. Throws if the record is damaged.
  void read(std::span<char> out);

  /// Decodes up to `offset`, which is not before `position()`.
  void skip_to(uint64_t offset);

  /// Moves the skipped bytes at `offset` into the start of `out`, and returns how many there were.
  size_t take_skipped(uint64_t offset, std::span<char> out);

  /// Whether the stream has nothing more to give.
  [[nodiscard]] bool is_spent() const { return position_ == size_ && skipped_.empty(); }

  [[nodiscard]] uint64_t memory() const;

 private:
  Decoder::Progress decode_into(std::span<char> out);
  void finish();
  [[noreturn]] void fail_as_damaged() const;

  const Record& stored_;
  uint64_t size_;
  uint64_t position_ = 0;
  std::unique_ptr<Decoder> decoder_;  // Null once the end has been reached.
  bool is_at_end_ = false;

  Buffer input_;
  uint64_t input_capacity_ = 0;
  std::string_view undecoded_;  // The part of `input_` that the decoder has not consumed.
  uint64_t stored_read_ = 0;

  std::map<uint64_t, std::string> skipped_;  // By offset.
  uint64_t skipped_bytes_ = 0;
};

}  // namespace ckavg
