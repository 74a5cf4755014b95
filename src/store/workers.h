#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace ckavg {

/// Returns how many reads or requests may be in flight at once.
unsigned most_in_flight();

/// A thread pool for tasks that mostly wait for a store. A thread is added, up to a limit, whenever
/// a task would otherwise queue, so the pool grows with the store's latency.
class Workers {
 public:
  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  /// Queues a task, which must not throw. Tasks start in the order that they were added.
  void add(std::function<void()> task);

  /// Drops the tasks that have not started, interrupts the others, and waits for them.
  void stop();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  std::atomic<bool> is_stopping_ = false;
};

}  // namespace ckavg
