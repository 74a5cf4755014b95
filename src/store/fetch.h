// Reading many places of slow sources at once. Code that knows what it is about to read says so
// with a Fetch, and then reads as usual: the sources serve those reads from what has arrived.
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

/// More than this is fetched as several reads, which then run side by side.
constexpr uint64_t kLargestRead = uint64_t{8} << 20U;

/// Spans that are this close are always read as one. It is room for a zip's header, or padding.
constexpr uint64_t kSmallGap = 2048;

/// The reads that cover `spans`, with neighbours joined. Spans of sources that are not slow, or
/// that lie outside their source, are left out.
std::vector<Span> join_spans(std::vector<Span> spans);

/// One read that has been asked for ahead.
class Block {
 public:
  Block(Span span, std::shared_ptr<Buffer> memory, char* bytes)
      : span_(span), memory_(std::move(memory)), bytes_(bytes) {}

  [[nodiscard]] const Span& span() const { return span_; }

  /// Reads it, unless another thread has started to. A failure is kept for whoever wants the bytes.
  void load();

  /// Waits for the bytes, and fills as much of `out` as it has from `offset`. It gives that count.
  size_t copy_to(uint64_t offset, std::span<char> out);

  /// After this it no longer uses its source.
  void retire();

 private:
  Span span_;
  std::shared_ptr<Buffer> memory_;
  char* bytes_;
  std::atomic<bool> is_claimed_ = false;
  bool is_retired_ = false;  // Before it was ever loaded.
  std::promise<void> promise_;
  std::shared_future<void> loaded_ = promise_.get_future();
};

/// Holds bytes of slow sources for as long as it lives. The sources must outlive it.
class Fetch {
 public:
  /// As much of `spans` as fits a quarter of the buffer, since several inputs are opened at once.
  explicit Fetch(std::vector<Span> spans);

  /// For a caller that fetches again and again. `reads` are from `join_spans`.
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

/// Calls `task` for each index: one after another, or several at once if sources are slow.
void for_each_waiting(size_t count, const std::function<void(size_t)>& task);

}  // namespace ckavg
