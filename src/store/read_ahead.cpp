#include "store/read_ahead.h"

#include <algorithm>

namespace ckavg {
namespace {

// More batches keep the flow steadier, and fewer make each read larger.
constexpr uint64_t kBatches = 8;

// While no source is slow, a batch has this many steps and fetches nothing. The next batch checks
// again for slow sources.
constexpr uint64_t kStepsUnplanned = 16;
constexpr uint64_t kMostSteps = 4096;

}  // namespace

// Returns how many bytes to keep in flight: several times what a fast network carries during the
// sources' latency. A short latency thus needs little memory, which then stays in the CPU's cache.
uint64_t ReadAhead::window() const {
  constexpr uint64_t kBytesForANanosecond = 32;
  constexpr uint64_t kLeast = uint64_t{32} << 20U;
  const uint64_t wanted = static_cast<uint64_t>(delay_.count()) * kBytesForANanosecond;
  return std::min(std::max(wanted, kLeast), buffer_);
}

void ReadAhead::enter(uint64_t step) {
  const std::scoped_lock lock(mutex_);
  const auto has_room = [&] {
    const uint64_t room = window() - std::min(window(), held_);
    const uint64_t usual = batches_.empty() ? 0 : batches_.back().bytes;
    return Source::any_is_slow() && batches_.size() < kBatches &&
           room >= std::max(usual, window() / kBatches);
  };
  while (planned_ <= step || (planned_ < steps_ && has_room())) plan_batch();
}

void ReadAhead::leave(uint64_t step) {
  std::unique_ptr<Fetch> finished;  // It is destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  const auto batch = std::ranges::find_if(batches_, [&](const Batch& b) { return b.end > step; });
  // No batch has this step if another thread threw while planning it, and the work is being
  // abandoned.
  if (batch == batches_.end() || --batch->steps_left > 0) return;
  held_ -= batch->bytes;
  finished = std::move(batch->fetch);
  batches_.erase(batch);
}

void ReadAhead::plan_batch() {
  const uint64_t first = planned_;
  std::vector<Span> spans;
  if (!Source::any_is_slow()) planned_ = std::min(steps_, first + kStepsUnplanned);
  if (planned_ == first) {
    uint64_t bytes = 0;
    for (std::vector<Span> own; planned_ < std::min(steps_, first + kMostSteps); ++planned_) {
      own.clear();
      spans_of_(planned_, own);
      std::erase_if(own, [](const Span& span) { return !span.source->is_slow(); });
      for (const Span& span : own) delay_ = std::max(delay_, span.source->delay());
      bytes += total_size(own) + (own.size() * kSmallGap);
      if (planned_ > first && bytes > window() / kBatches) break;
      spans.insert(spans.end(), own.begin(), own.end());
    }
  }
  // A single step may need more than the window holds. That step then reads the rest on demand.
  std::vector<Span> reads = join_spans(std::move(spans));
  keep_within(reads, window() - std::min(window(), held_));
  Batch batch{.end = planned_, .steps_left = planned_ - first, .bytes = total_size(reads)};
  if (!reads.empty()) batch.fetch = std::make_unique<Fetch>(reads, workers_, take_memory());
  held_ += batch.bytes;
  batches_.push_back(std::move(batch));
}

// Returns a buffer from a pool. Fresh memory costs a page fault for every 4 KiB, which takes longer
// than the read that fills it.
std::shared_ptr<Buffer> ReadAhead::take_memory() {
  const std::scoped_lock lock(spare_mutex_);
  if (spare_.empty()) spare_.push_back(std::make_unique<Buffer>());
  spare_.back()->take(window() / kBatches);
  Buffer* memory = spare_.back().release();
  spare_.pop_back();
  return {memory, [this](Buffer* used) {
            const std::scoped_lock returning(spare_mutex_);
            spare_.emplace_back(used);
          }};
}

}  // namespace ckavg
