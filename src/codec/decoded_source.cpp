#include "codec/decoded_source.h"

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "base/context.h"
#include "codec/decoding_stream.h"
#include "os/scratch.h"

namespace ckavg {
namespace {

using StreamPtr = std::unique_ptr<DecodingStream>;

// Holds each source's stream between its reads. Reading a row of a tensor needs a stream for every
// chunk across the row in every input, so the streams share a quarter of --buffer.
class IdleStreams {
 public:
  static IdleStreams& instance() {
    static IdleStreams streams;
    return streams;
  }

  // Returns null if the source has no stream, or its stream was closed to make room.
  StreamPtr take(const Source* owner) {
    const std::scoped_lock lock(mutex_);
    return remove(owner);
  }

  void put(const Source* owner, StreamPtr stream) {
    const std::scoped_lock lock(mutex_);
    const uint64_t memory = stream->memory();
    while (!by_use_.empty() && memory_ + memory > current_context().buffer / 4)
      remove(by_use_.back().owner);
    by_use_.push_front({owner, std::move(stream), memory});
    places_[owner] = by_use_.begin();
    memory_ += memory;
  }

 private:
  struct Idle {
    const Source* owner;
    StreamPtr stream;
    uint64_t memory;
  };

  StreamPtr remove(const Source* owner) {
    const auto place = places_.extract(owner);
    if (!place) return nullptr;
    StreamPtr stream = std::move(place.mapped()->stream);
    memory_ -= place.mapped()->memory;
    by_use_.erase(place.mapped());
    return stream;
  }

  std::mutex mutex_;
  std::list<Idle> by_use_;
  std::unordered_map<const Source*, std::list<Idle>::iterator> places_;
  uint64_t memory_ = 0;
};

// A lock that, when released, goes to the waiting thread with the lowest offset.
class OffsetLock {
 public:
  class Holder {
   public:
    Holder(OffsetLock& lock, uint64_t offset) : lock_(lock) {
      std::unique_lock guard(lock.mutex_);
      const auto own = lock.waiting_.insert(offset);
      lock.released_.wait(guard, [&] { return !lock.is_held_ && lock.waiting_.begin() == own; });
      lock.waiting_.erase(own);
      lock.is_held_ = true;
    }
    Holder(const Holder&) = delete;
    Holder& operator=(const Holder&) = delete;
    ~Holder() {
      const std::scoped_lock guard(lock_.mutex_);
      lock_.is_held_ = false;
      lock_.released_.notify_all();
    }

   private:
    OffsetLock& lock_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::multiset<uint64_t> waiting_;
  bool is_held_ = false;
};

class DecodedSource final : public Source {
 public:
  DecodedSource(const Record& stored, Compression compression, uint64_t size,
                std::shared_ptr<Scratch> scratch)
      : Source(stored.source->label(), size, stored.source->version()),
        stored_(stored),
        compression_(compression),
        scratch_(std::move(scratch)) {
    // Reading ahead of a slow source then decodes ahead too.
    set_delay(stored.source->delay());
  }
  DecodedSource(const DecodedSource&) = delete;
  DecodedSource& operator=(const DecodedSource&) = delete;
  ~DecodedSource() override { IdleStreams::instance().take(this); }

  void check_unchanged() const override { stored_.source->check_unchanged(); }
  [[nodiscard]] bool is_sequential() const override { return true; }

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    {
      const OffsetLock::Holder turn(lock_, offset);
      constexpr uint64_t kHarmless = uint64_t{16} << 20U;
      if (!in_scratch_ && wasted_ / 4 > size() + kHarmless) in_scratch_ = decode_to_scratch();
      if (!in_scratch_) {
        decode(offset, out);
        return;
      }
    }
    scratch_->read(in_scratch_.value() + offset, out);
  }

  void decode(uint64_t offset, std::span<char> out) const {
    StreamPtr stream = IdleStreams::instance().take(this);
    while (stream && !out.empty() && offset < stream->position()) {
      const size_t count = stream->take_skipped(offset, out);
      if (count == 0) stream.reset();
      wasted_ -= std::min<uint64_t>(wasted_, count);
      offset += count;
      out = out.subspan(count);
    }
    const bool is_new = !stream;
    if (is_new) stream = std::make_unique<DecodingStream>(stored_, compression_, size());
    if (!out.empty()) {
      wasted_ += offset - stream->position();
      stream->skip_to(offset);
      stream->read(out);
    }
    // A short read at the start is a look at a header or a sample, which no next read follows.
    constexpr uint64_t kLongestLook = uint64_t{16} << 10U;
    if (!stream->is_spent() && !(is_new && stream->position() <= kLongestLook))
      IdleStreams::instance().put(this, std::move(stream));
  }

  [[nodiscard]] uint64_t decode_to_scratch() const {
    IdleStreams::instance().take(this);
    const uint64_t start = scratch_->reserve(size());
    DecodingStream stream(stored_, compression_, size());
    for (std::string bytes; stream.position() < size();) {
      check_stop();
      const uint64_t offset = stream.position();
      bytes.resize(std::min(size() - offset, uint64_t{1} << 20U));
      stream.read(bytes);
      scratch_->write(start + offset, bytes);
    }
    return start;
  }

  Record stored_;
  Compression compression_;
  std::shared_ptr<Scratch> scratch_;
  mutable OffsetLock lock_;
  mutable uint64_t wasted_ = 0;  // Bytes that were decoded only to get past them.
  mutable std::optional<uint64_t> in_scratch_;
};

}  // namespace

SourcePtr DecodedSources::open(const Record& stored, Compression compression, uint64_t size) {
  const Limit& ratio = compression == Compression::zstd ? limits::kZstdRatio : limits::kInflation;
  ratio.check(size / std::max<uint64_t>(stored.size, 1));
  if (!scratch_) scratch_ = std::make_shared<Scratch>();
  return std::make_shared<DecodedSource>(stored, compression, size, scratch_);
}

}  // namespace ckavg
