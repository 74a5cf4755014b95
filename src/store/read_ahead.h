#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "store/fetch.h"

namespace ckavg {

/// Prefetches the reads of a long task ahead of time, within a bound on memory.
///
/// The task is a series of numbered steps, which threads start roughly in order. Steps are grouped
/// into batches, each with one Fetch. Once a batch's steps are done, a later batch reuses its
/// memory. ReadAhead fetches only from input files whose reads have a long latency, as in a bucket
/// or on a network filesystem (`Source::is_slow`). With no such file, it takes no memory.
class ReadAhead {
 public:
  /// A callback that appends the byte ranges of input files that `step` will read. ReadAhead never
  /// calls it from two threads at once.
  using SpansOf = std::function<void(uint64_t step, std::vector<Span>&)>;

  ReadAhead(uint64_t steps, SpansOf spans_of, uint64_t buffer)
      : steps_(steps), spans_of_(std::move(spans_of)), buffer_(buffer) {}
  ~ReadAhead() { workers_.stop(); }

  /// Calls `work`, which makes the step's reads. The caller must not run a step twice.
  template <typename Work>
  void run(uint64_t step, const Work& work) {
    enter(step);
    work();
    leave(step);
  }

 private:
  struct Batch {
    uint64_t end = 0;  // One past the batch's last step.
    uint64_t steps_left = 0;
    uint64_t bytes = 0;
    std::unique_ptr<Fetch> fetch;
  };

  void enter(uint64_t step);
  void leave(uint64_t step);
  void plan_batch();
  [[nodiscard]] uint64_t window() const;
  std::shared_ptr<Buffer> take_memory();

  uint64_t steps_;
  SpansOf spans_of_;
  uint64_t buffer_;

  std::mutex spare_mutex_;
  std::vector<std::unique_ptr<Buffer>> spare_;

  std::mutex mutex_;
  std::list<Batch> batches_;
  uint64_t planned_ = 0;  // The steps before this one are in batches.
  uint64_t held_ = 0;     // The total bytes of the batches that are in memory now.
  std::chrono::nanoseconds delay_{};
  Workers workers_;
};

}  // namespace ckavg
