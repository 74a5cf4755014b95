#include "codec/decoder.h"

#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "base/fail.h"

namespace ckavg {
namespace {

class DeflateDecoder final : public Decoder {
 public:
  DeflateDecoder() {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  DeflateDecoder(const DeflateDecoder&) = delete;
  DeflateDecoder& operator=(const DeflateDecoder&) = delete;
  ~DeflateDecoder() override { inflateEnd(&stream_); }

  std::optional<Progress> decode(std::string_view in, std::span<char> out) override {
    const auto in_size = static_cast<uInt>(std::min(in.size(), kMostInOneCall));
    const auto out_size = static_cast<uInt>(std::min(out.size(), kMostInOneCall));
    // zlib does not write to its input, but declares it without const.
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(in.data()));
    stream_.avail_in = in_size;
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out_size;
    const int status = ::inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) return std::nullopt;
    return Progress{in_size - stream_.avail_in, out_size - stream_.avail_out,
                    status == Z_STREAM_END};
  }

  // The window, and zlib's own state.
  [[nodiscard]] uint64_t memory() const override { return (uint64_t{1} << MAX_WBITS) + 8000; }

 private:
  static constexpr size_t kMostInOneCall = std::numeric_limits<uInt>::max();

  z_stream stream_{};
};

class ZstdDecoder final : public Decoder {
 public:
  ZstdDecoder() {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax,
                           std::countr_zero(limits::kZstdWindow.most));
  }

  std::optional<Progress> decode(std::string_view in, std::span<char> out) override {
    ZSTD_inBuffer from{in.data(), in.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_getErrorCode(status) == ZSTD_error_frameParameter_windowTooLarge)
      limits::kZstdWindow.refuse();
    if (ZSTD_isError(status) != 0) return std::nullopt;
    return Progress{from.pos, to.pos, status == 0};
  }

  [[nodiscard]] uint64_t memory() const override { return ZSTD_sizeof_DCtx(context_.get()); }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

std::unique_ptr<Decoder> Decoder::make(Compression compression) {
  if (compression == Compression::zstd) return std::make_unique<ZstdDecoder>();
  return std::make_unique<DeflateDecoder>();
}

std::string decode_whole(Compression compression, std::string_view stored, const Limit& limit) {
  constexpr size_t kStep = size_t{64} << 10U;
  const std::unique_ptr<Decoder> decoder = Decoder::make(compression);
  std::string decoded;
  while (true) {
    const size_t size = decoded.size();
    decoded.resize(size + kStep);
    const auto progress = decoder->decode(stored, std::span(decoded).subspan(size));
    if (!progress || (!progress->is_at_end && progress->consumed + progress->produced == 0))
      fail(ErrorKind::corrupt, "its compressed data is damaged");
    decoded.resize(size + progress->produced);
    limit.check(decoded.size());
    stored.remove_prefix(progress->consumed);
    if (progress->is_at_end) return decoded;
  }
}

}  // namespace ckavg
