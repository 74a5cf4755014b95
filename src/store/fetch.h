// Prefetches many ranges of slow sources at once. Code that knows which ranges it will read creates
// a Fetch, and then calls `Source::read` as usual, which copies from the prefetched bytes.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "base/buffer.h"
#include "store/source.h"
#include "store/workers.h"

namespace ckavg {

struct Span {
  const Source* source = nullptr;
  uint64_t offset = 0;
  uint64_t size = 0;

  [[nodiscard]] uint64_t end() const { return offset + size; }
};

/// A larger range is split into several reads, which run in parallel.
constexpr uint64_t kLargestRead = uint64_t{8} << 20U;

/// Spans at most this far apart are always read together. The gap allows for a zip header or
/// padding.
constexpr uint64_t kSmallGap = 2048;

/// Returns the reads that cover `spans`, with neighbours joined. Omits spans whose source is not
/// slow, and spans that lie outside their source.
std::vector<Span> join_spans(std::vector<Span> spans);

/// One prefetched range of a source.
class Block {
 public:
  Block(Span span, std::shared_ptr<Buffer> memory, char* bytes)
      : span_(span), memory_(std::move(memory)), bytes_(bytes) {}

  [[nodiscard]] const Span& span() const { return span_; }

  /// Reads the range, unless another thread has started to. Any exception is stored for `copy_to`
  /// to throw.
  void load();

  /// Waits for the read, and copies as many bytes as the block has from the source's `offset` into
  /// `out`. Returns the number of bytes copied.
  size_t copy_to(uint64_t offset, std::span<char> out);

  /// Cancels the read, or waits for it if it has started. The block then no longer uses its source.
  void retire();

 private:
  Span span_;
  std::shared_ptr<Buffer> memory_;
  char* bytes_;
  std::atomic<bool> is_claimed_ = false;
  bool is_retired_ = false;  // Set if `retire` ran before the read started.
  std::promise<void> promise_;
  std::shared_future<void> loaded_ = promise_.get_future();
};

/// Prefetches ranges of slow sources, and keeps the bytes until it is destroyed. The sources must
/// outlive the Fetch.
class Fetch {
 public:
  /// Fetches as many of `spans` as fit in a quarter of `Context::buffer`. The rest of that budget
  /// is left for other inputs, since several are opened at once.
  explicit Fetch(std::vector<Span> spans);

  /// For a caller that fetches repeatedly, and reuses threads and memory. `reads` must come from
  /// `join_spans`.
  Fetch(const std::vector<Span>& reads, Workers& workers, const std::shared_ptr<Buffer>& memory);

  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch();

 private:
  void start(const std::vector<Span>& reads, Workers& workers,
             const std::shared_ptr<Buffer>& memory);

  std::vector<std::shared_ptr<Block>> blocks_;
  std::unique_ptr<Workers> own_workers_;
};

uint64_t total_size(const std::vector<Span>& spans);

/// Drops spans from the end until the rest come to at most `bytes`.
void keep_within(std::vector<Span>& spans, uint64_t bytes);

/// Calls `task` for each index below `count`: in sequence, or in parallel once any source is slow.
void for_each_waiting(size_t count, const std::function<void(size_t)>& task);

}  // namespace ckavg
