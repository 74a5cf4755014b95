#include "os/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "os/platform.h"

namespace ckavg {

unsigned thread_count(unsigned requested) {
  // Each thread may hold an input and an output open, beside the half of all descriptors that the
  // inputs' cache takes.
  const auto affordable =
      static_cast<unsigned>(std::clamp<uint64_t>(descriptor_limit() / 8, 1, 1024));
  if (requested > 0) return std::min(requested, affordable);
  // More would only queue for the memory bus or the disk, and take cores from a trainer.
  constexpr unsigned kMost = 8;
  return std::min(std::clamp(os::usable_cores(), 1U, kMost), affordable);
}

void parallel_for(uint64_t count, unsigned threads,
                  const std::function<void(uint64_t, unsigned)>& task,
                  const std::function<void()>& poll) {
  std::atomic<uint64_t> next = 0;
  std::mutex mutex;
  std::condition_variable finished;
  auto running = static_cast<unsigned>(std::min<uint64_t>(threads, count));
  std::exception_ptr failure;
  uint64_t failed_index = count;

  const auto work = [&](unsigned thread) {
    for (uint64_t index = next++; index < count; index = next++) {
      try {
        task(index, thread);
      } catch (...) {
        next = count;
        const std::scoped_lock lock(mutex);
        if (index < failed_index) failure = std::current_exception();
        failed_index = std::min(failed_index, index);
      }
    }
    const std::scoped_lock lock(mutex);
    if (--running == 0) finished.notify_one();
  };

  std::vector<std::jthread> workers;
  try {
    for (unsigned thread = 0, total = running; thread < total; ++thread) {
      workers.emplace_back(work, thread);
    }
    while (true) {
      if (poll) poll();
      std::unique_lock lock(mutex);
      if (finished.wait_for(lock, std::chrono::milliseconds(100), [&] { return running == 0; })) {
        break;
      }
    }
  } catch (...) {
    next = count;
    throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckavg
