#include "store/fetch.h"

#include <algorithm>
#include <cstring>

#include "base/context.h"
#include "os/parallel.h"

namespace ckavg {

uint64_t total_size(const std::vector<Span>& spans) {
  uint64_t total = 0;
  for (const Span& span : spans) total += span.size;
  return total;
}

void keep_within(std::vector<Span>& spans, uint64_t bytes) {
  for (uint64_t total = total_size(spans); total > bytes; spans.pop_back()) {
    total -= spans.back().size;
  }
}

std::vector<Span> join_spans(std::vector<Span> spans) {
  std::erase_if(spans, [](const Span& span) {
    const uint64_t size = span.source->size();
    return !span.source->is_slow() || span.size == 0 || span.offset > size ||
           span.size > size - span.offset;
  });
  std::ranges::sort(spans, {},
                    [](const Span& span) { return std::pair(span.source, span.offset); });
  // Reading across a gap of up to kWideGap also saves a request, but all such gaps together may add
  // only a few percent to the bytes read.
  constexpr uint64_t kWideGap = uint64_t{128} << 10U;
  uint64_t spare = kWideGap + (total_size(spans) / 32);
  std::vector<Span> joined;
  for (const Span& span : spans) {
    if (!joined.empty() && joined.back().source == span.source) {
      Span& last = joined.back();
      const uint64_t gap = span.offset - std::min(span.offset, last.end());
      if (gap <= std::clamp(spare, kSmallGap, kWideGap)) {
        if (gap > kSmallGap) spare -= gap;
        last.size = std::max(last.end(), span.end()) - last.offset;
        continue;
      }
    }
    joined.push_back(span);
  }
  std::vector<Span> reads;
  for (const Span& span : joined) {
    for (uint64_t offset = span.offset; offset < span.end(); offset += kLargestRead) {
      reads.push_back({span.source, offset, std::min(kLargestRead, span.end() - offset)});
    }
  }
  return reads;
}

void Block::load() {
  if (is_claimed_.exchange(true)) return;
  try {
    span_.source->read_within_bounds(span_.offset, {bytes_, span_.size});
    promise_.set_value();
  } catch (...) {
    promise_.set_exception(std::current_exception());
  }
}

size_t Block::copy_to(uint64_t offset, std::span<char> out) {
  load();
  while (loaded_.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready)
    check_stop();
  loaded_.get();
  if (is_retired_) return 0;
  const size_t count = std::min<uint64_t>(out.size(), span_.end() - offset);
  std::memcpy(out.data(), bytes_ + (offset - span_.offset), count);
  return count;
}

void Block::retire() {
  if (is_claimed_.exchange(true)) {
    loaded_.wait();
    return;
  }
  // A reader may have found this block just before it was removed from its source. That reader
  // copies nothing, and looks up the offset again.
  is_retired_ = true;
  promise_.set_value();
}

Fetch::Fetch(std::vector<Span> spans) {
  std::erase_if(spans, [](const Span& span) {
    const std::shared_ptr<Block> held =
        span.source->is_slow() ? span.source->block_at(span.offset) : nullptr;
    return held && held->span().end() >= span.end();
  });
  std::vector<Span> reads = join_spans(std::move(spans));
  keep_within(reads, current_context().buffer / 4);
  if (reads.empty()) return;
  own_workers_ = std::make_unique<Workers>();
  start(reads, *own_workers_, std::make_shared<Buffer>());
}

Fetch::Fetch(const std::vector<Span>& reads, Workers& workers,
             const std::shared_ptr<Buffer>& memory) {
  start(reads, workers, memory);
}

void Fetch::start(const std::vector<Span>& reads, Workers& workers,
                  const std::shared_ptr<Buffer>& memory) {
  char* bytes = memory->take(total_size(reads)).data();
  for (const Span& read : reads) {
    const auto block = blocks_.emplace_back(std::make_shared<Block>(read, memory, bytes));
    bytes += read.size;
    {
      const std::scoped_lock lock(read.source->mutex_);
      read.source->blocks_.emplace(read.offset, block);
    }
    // A task that is still queued when its block has been used must not hold on to the memory.
    workers.add([wanted = std::weak_ptr(block)] {
      if (const std::shared_ptr<Block> still = wanted.lock()) still->load();
    });
  }
}

Fetch::~Fetch() {
  for (const std::shared_ptr<Block>& block : blocks_) {
    const Source& source = *block->span().source;
    const std::scoped_lock lock(source.mutex_);
    auto entry = source.blocks_.lower_bound(block->span().offset);
    while (entry->second != block) ++entry;
    source.blocks_.erase(entry);
  }
  own_workers_.reset();
  for (const std::shared_ptr<Block>& block : blocks_) block->retire();
}

void for_each_waiting(size_t count, const std::function<void(size_t)>& task) {
  constexpr unsigned kAtOnce = 16;
  size_t done = 0;
  while (done < count && (!Source::any_is_slow() || done + 1 == count)) task(done++);
  if (done == count) return;
  parallel_for(count - done, thread_count(kAtOnce),
               [&](uint64_t index, unsigned /*thread*/) { task(done + index); });
}

}  // namespace ckavg
