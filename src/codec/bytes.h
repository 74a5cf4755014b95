// Reading and writing the little-endian fields of binary formats.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "ckavg/error.h"

namespace ckavg {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

/// Thrown when the input ends in the middle of a field or structure.
class EndOfBytes : public Error {
 public:
  explicit EndOfBytes(std::string_view what, uint64_t lacking = 1)
      : Error(ErrorKind::corrupt, std::string(what) + " ends too soon: it is truncated or damaged"),
        missing(lacking) {}

  uint64_t missing;  ///< A lower bound on how many more bytes are needed.
};

/// A bounds-checked cursor over bytes in memory.
class ByteReader {
 public:
  /// `what` names the bytes in errors, as in "the pickle". Both views must outlive the reader.
  ByteReader(std::string_view bytes, std::string_view what) : bytes_(bytes), what_(what) {}

  [[nodiscard]] size_t position() const { return position_; }
  [[nodiscard]] size_t remaining() const { return bytes_.size() - position_; }
  [[nodiscard]] std::string_view since(size_t start) const {
    return bytes_.substr(start, position_ - start);
  }

  std::string_view take(uint64_t count) {
    if (count > remaining()) throw EndOfBytes(what_, count - remaining());
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }

  template <typename Number>
  Number read() {
    Number value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  /// Returns the bytes up to the next newline, and moves past the newline.
  std::string_view line() {
    const size_t end = bytes_.find('\n', position_);
    if (end == std::string_view::npos) throw EndOfBytes(what_);
    const std::string_view text = take(end - position_);
    ++position_;
    return text;
  }

 private:
  std::string_view bytes_;
  std::string_view what_;
  size_t position_ = 0;
};

/// Appends the low bytes of `value` as a `Field`.
template <typename Field>
void put(std::string& out, auto value) {
  const auto field = static_cast<Field>(value);
  out.append(reinterpret_cast<const char*>(&field), sizeof field);
}

/// Bytes to be written at a given offset of an output file.
struct Patch {
  uint64_t offset = 0;
  std::string bytes;
};

}  // namespace ckavg
