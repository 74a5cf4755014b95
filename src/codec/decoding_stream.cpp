#include "codec/decoding_stream.h"

#include <algorithm>
#include <array>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "store/fetch.h"

namespace ckavg {
namespace {

// Enough for one read ahead of a slow source, and many of the engine's chunks.
constexpr uint64_t kMostSkippedBytes = 2 * kLargestRead;
constexpr uint64_t kSkipStep = uint64_t{256} << 10U;

// What a map's node and a string cost beyond the bytes that they hold.
constexpr uint64_t kBytesOfAnEntry = 96;

}  // namespace

DecodingStream::DecodingStream(const Record& stored, Compression compression, uint64_t size)
    : stored_(stored), size_(size), decoder_(Decoder::make(compression)) {}

void DecodingStream::read(std::span<char> out) {
  while (!out.empty()) {
    const size_t produced = decode_into(out).produced;
    position_ += produced;
    out = out.subspan(produced);
  }
  if (position_ == size_ && decoder_) finish();
}

Decoder::Progress DecodingStream::decode_into(std::span<char> out) {
  if (undecoded_.empty() && stored_read_ < stored_.size) {
    // Weights hardly compress, so the output's size is about the input that it needs. A slow source
    // is also asked for one more block of zstd, which saves a second request.
    constexpr uint64_t kLeast = uint64_t{16} << 10U;
    const uint64_t wanted = stored_.source->is_slow()
                                ? std::min(out.size(), kLargestRead) + (kSkipStep / 2)
                                : std::clamp<uint64_t>(out.size(), kLeast, kSkipStep);
    const std::span<char> input = input_.take(std::min(wanted, stored_.size - stored_read_));
    input_capacity_ = std::max(input_capacity_, input.size());
    stored_.source->read(stored_.offset + stored_read_, input);
    stored_read_ += input.size();
    undecoded_ = {input.data(), input.size()};
  }
  const std::optional<Decoder::Progress> progress =
      in_file(stored_.source->label(), [&] { return decoder_->decode(undecoded_, out); });
  if (!progress) fail_as_damaged();
  if (progress->consumed + progress->produced == 0 && (!progress->is_at_end || position_ < size_))
    fail_as_damaged();
  undecoded_.remove_prefix(progress->consumed);
  is_at_end_ = progress->is_at_end;
  return *progress;
}

// The stream's end may hold a checksum, and must not hold more data.
void DecodingStream::finish() {
  std::array<char, 1> excess{};
  while (!is_at_end_) {
    if (decode_into(excess).produced > 0) fail_as_damaged();
  }
  decoder_.reset();
  undecoded_ = {};
  input_ = {};
  input_capacity_ = 0;
}

void DecodingStream::skip_to(uint64_t offset) {
  while (position_ < offset) {
    check_stop();
    std::string& bytes = skipped_[position_];
    bytes.resize(std::min(kSkipStep, offset - position_));
    skipped_bytes_ += bytes.size() + kBytesOfAnEntry;
    read(bytes);
    for (; skipped_bytes_ > kMostSkippedBytes; skipped_.erase(skipped_.begin()))
      skipped_bytes_ -= skipped_.begin()->second.size() + kBytesOfAnEntry;
  }
}

size_t DecodingStream::take_skipped(uint64_t offset, std::span<char> out) {
  auto found = skipped_.upper_bound(offset);
  if (found == skipped_.begin()) return 0;
  const auto& [start, bytes] = *--found;
  if (offset - start >= bytes.size()) return 0;
  const size_t count = bytes.copy(out.data(), out.size(), offset - start);

  // What lies before and after the bytes that were taken stays, for the threads that want it.
  std::array<std::pair<uint64_t, std::string>, 2> rests = {
      {{start, bytes.substr(0, offset - start)},
       {offset + count, bytes.substr(offset - start + count)}}};
  skipped_bytes_ -= bytes.size() + kBytesOfAnEntry;
  skipped_.erase(found);
  for (auto& rest : rests) {
    if (rest.second.empty()) continue;
    skipped_bytes_ += rest.second.size() + kBytesOfAnEntry;
    skipped_.insert(std::move(rest));
  }
  return count;
}

uint64_t DecodingStream::memory() const {
  return (decoder_ ? decoder_->memory() : 0) + input_capacity_ + skipped_bytes_;
}

void DecodingStream::fail_as_damaged() const {
  fail(ErrorKind::corrupt, "{} is damaged: record {} does not decompress to its {}",
       quote(stored_.source->label()), quote(stored_.name), count_of(size_, "byte"));
}

}  // namespace ckavg
