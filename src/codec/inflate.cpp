#include "codec/inflate.h"

#include <zlib.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "base/fail.h"
#include "base/text.h"
#include "os/scratch.h"
#include "store/fetch.h"

namespace ckavg {

namespace {

class InflatedSource final : public Source {
 public:
  InflatedSource(const Record& deflated, uint64_t size, std::shared_ptr<Scratch> scratch)
      : Source(deflated.source->label(), size, deflated.source->version()),
        deflated_(deflated),
        scratch_(std::move(scratch)) {}

  void check_unchanged() const override { deflated_.source->check_unchanged(); }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    std::unique_lock lock(mutex_);
    if (!start_) start_ = inflate_to_scratch();
    const uint64_t start = *start_;
    lock.unlock();
    scratch_->read(start + offset, out);
  }

  [[nodiscard]] uint64_t inflate_to_scratch() const {
    constexpr uint64_t kBufferSize = uint64_t{128} << 10U;
    z_stream stream{};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
    const std::unique_ptr<z_stream, int (*)(z_streamp)> cleanup(&stream, inflateEnd);

    const uint64_t start = scratch_->reserve(size());
    std::string in;
    std::string out(std::min(kBufferSize, size() + 1), '\0');
    for (int status = Z_OK; status != Z_STREAM_END;) {
      if (stream.avail_in == 0) {
        const uint64_t most = deflated_.source->is_slow() ? kLargestRead : kBufferSize;
        in = deflated_.source->read(deflated_.offset + stream.total_in,
                                    std::min(most, deflated_.size - stream.total_in));
        stream.next_in = reinterpret_cast<Bytef*>(in.data());
        stream.avail_in = static_cast<uInt>(in.size());
      }
      const uint64_t before = stream.total_out;
      stream.next_out = reinterpret_cast<Bytef*>(out.data());
      stream.avail_out = static_cast<uInt>(out.size());
      status = ::inflate(&stream, Z_NO_FLUSH);
      if (status == Z_STREAM_END ? stream.total_out != size()
                                 : status != Z_OK || stream.total_out > size()) {
        fail(ErrorKind::corrupt, "{} is damaged: record {} does not inflate to its {}",
             quote(label()), quote(deflated_.name), count_of(size(), "byte"));
      }
      scratch_->write(start + before, std::string_view(out).substr(0, stream.total_out - before));
    }
    return start;
  }

  Record deflated_;
  std::shared_ptr<Scratch> scratch_;
  mutable std::mutex mutex_;
  mutable std::optional<uint64_t> start_;
};

}  // namespace

SourcePtr Inflater::inflate_lazily(const Record& deflated, uint64_t size) {
  limits::kInflation.check(size / std::max<uint64_t>(deflated.size, 1));
  if (!scratch_) scratch_ = std::make_shared<Scratch>();
  return std::make_shared<InflatedSource>(deflated, size, scratch_);
}

}  // namespace ckavg
