// Streaming decompression, by zlib and libzstd, behind one interface.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/limits.h"

namespace ckavg {

enum class Compression : uint8_t {
  deflate,  ///< With no header, as in a zip archive.
  zstd,
};

class Decoder {
 public:
  struct Progress {
    size_t consumed = 0;
    size_t produced = 0;
    bool is_at_end =
        false;  ///< The compressed stream is complete, and all of it has been produced.
  };

  static std::unique_ptr<Decoder> make(Compression compression);

  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  /// Decodes until `in` is used up or `out` is full. Returns nullopt if the stream is damaged.
  virtual std::optional<Progress> decode(std::string_view in, std::span<char> out) = 0;

  /// The bytes of memory that the decoder holds at present.
  [[nodiscard]] virtual uint64_t memory() const = 0;
};

/// Decodes a small stream whose decoded size is not known beforehand.
std::string decode_whole(Compression compression, std::string_view stored, const Limit& limit);

}  // namespace ckavg
