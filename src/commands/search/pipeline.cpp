#include "commands/search/pipeline.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <list>

#include "base/context.h"
#include "engine/engine.h"

namespace ckavg {
namespace {

// The state of one call of Pipeline::run.
class PipelineRun {
 public:
  PipelineRun(const Pipeline& pipeline, size_t count, size_t jobs, const RunOptions& options)
      : pipeline_(pipeline), count_(count), jobs_(jobs), options_(options) {}
  PipelineRun(const PipelineRun&) = delete;
  PipelineRun& operator=(const PipelineRun&) = delete;

  // Tells the background tasks to stop. The futures' destructors then wait for their threads.
  ~PipelineRun() { is_stopping_ = true; }

  void run() {
    start_writing(0);
    while (writing_.valid() || !scoring_.empty()) {
      check_interrupt(options_);
      if (writing_.valid() && scoring_.size() < jobs_ && is_done(writing_)) start_scoring();
      const auto done =
          std::ranges::find_if(scoring_, [](const Scoring& one) { return is_done(one.score); });
      if (done == scoring_.end()) continue;
      const size_t index = done->index;
      const Score score = done->score.get();
      scoring_.erase(done);
      pipeline_.take(index, score);
    }
  }

 private:
  struct Scoring {
    size_t index;
    CandidatePath candidate;
    std::future<Score> score;
  };

  // A deferred future counts as done, since asking for its result runs the task.
  template <typename Result>
  static bool is_done(const std::future<Result>& future) {
    return future.wait_for(std::chrono::milliseconds(5)) != std::future_status::timeout;
  }

  template <typename Task>
  auto in_background(Task task) {
    return std::async(std::launch::async, [this, task = std::move(task),
                                           downloads = current_context().downloads] {
      const ContextScope scope({.buffer = options_.buffer,
                                .should_stop = [this] { return is_stopping_.load(); },
                                .downloads = downloads});
      return task();
    });
  }

  void start_writing(size_t index) {
    next_ = index;
    if (index < count_) writing_ = in_background([this, index] { return pipeline_.write(index); });
  }

  void start_scoring() {
    const size_t index = next_;
    const CandidatePath candidate = writing_.get();
    start_writing(index + 1);
    if (!candidate) {
      pipeline_.take(index, std::nullopt);
      return;
    }
    const auto score = [this, path = *candidate] { return pipeline_.score(path); };
    scoring_.push_back(
        {index, candidate,
         jobs_ == 1 ? std::async(std::launch::deferred, score) : in_background(score)});
  }

  const Pipeline& pipeline_;
  size_t count_;
  size_t jobs_;
  const RunOptions& options_;
  std::atomic<bool> is_stopping_ = false;
  size_t next_ = 0;  // The index of the candidate that is being written.
  std::future<CandidatePath> writing_;
  std::list<Scoring> scoring_;
};

}  // namespace

void Pipeline::run(size_t count, size_t jobs, const RunOptions& options) const {
  PipelineRun(*this, count, jobs, options).run();
}

}  // namespace ckavg
