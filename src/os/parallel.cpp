#include "os/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/context.h"
#include "ckavg/error.h"
#include "os/platform.h"

namespace ckavg {
namespace {

bool is_interruption(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    return error.kind() == ErrorKind::interrupted;
  } catch (...) {
    return false;
  }
}

}  // namespace

unsigned thread_count(unsigned requested) {
  // Each thread may hold an input and an output open, and the cache of input descriptors already
  // takes half of the limit.
  const auto affordable =
      static_cast<unsigned>(std::clamp<uint64_t>(descriptor_limit() / 8, 1, 1024));
  if (requested > 0) return std::min(requested, affordable);
  // More threads would only queue for the memory bus or the disk, and take cores from a trainer.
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
  std::atomic<bool> is_given_up = false;
  const Context inherited = {.buffer = current_context().buffer,
                             .should_stop = [&] { return is_given_up.load(); },
                             .downloads = current_context().downloads};

  const auto work = [&](unsigned thread) {
    const ContextScope scope(inherited);
    for (uint64_t index = next++; index < count; index = next++) {
      try {
        task(index, thread);
      } catch (...) {
        next = count;
        const std::scoped_lock lock(mutex);
        // If another task's failure interrupted this task, report that failure and not the
        // interrupt.
        if (is_given_up.exchange(true) && is_interruption(std::current_exception())) break;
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
      poll ? poll() : check_stop();
      std::unique_lock lock(mutex);
      if (finished.wait_for(lock, std::chrono::milliseconds(100), [&] { return running == 0; })) {
        break;
      }
    }
  } catch (...) {
    next = count;
    is_given_up = true;
    throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckavg
