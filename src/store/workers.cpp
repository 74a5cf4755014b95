#include "store/workers.h"

#include <system_error>
#include "base/context.h"
#include "os/parallel.h"

namespace ckavg {
namespace {

// The number of threads in all pools. Ten inputs that are opened at once must not start ten full
// pools.
std::atomic<size_t> all_threads = 0;

}  // namespace

unsigned most_in_flight() { return thread_count(64); }

void Workers::add(std::function<void()> task) {
  static const size_t most = most_in_flight();
  std::unique_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  const bool may_grow = threads_.empty() || (threads_.size() < most && all_threads < 2 * most);
  if (tasks_.size() > idle_ && may_grow) {
    try {
      threads_.emplace_back([this] { work(); });
      ++all_threads;
    } catch (const std::system_error&) {
      if (threads_.empty()) throw;  // Under a limit on threads, fewer do the same work.
    }
  }
  lock.unlock();
  wake_.notify_one();
}

void Workers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  all_threads -= threads_.size();
  threads_.clear();
  tasks_.clear();
}

void Workers::work() {
  const ContextScope scope({.should_stop = [this] { return is_stopping_.load(); }});
  while (true) {
    std::unique_lock lock(mutex_);
    ++idle_;
    wake_.wait(lock, [this] { return is_stopping_ || !tasks_.empty(); });
    --idle_;
    if (is_stopping_) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace ckavg
