#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>

#include "store/workers.h"

namespace ckavg::objects {

/// Sends in the background. All outboxes together hold at most half of the buffer, or one part.
class Outbox {
 public:
  ~Outbox() { stop(); }

  /// Waits for room for `bytes`, and then starts `send`. It throws if an earlier one has failed.
  void post(uint64_t bytes, std::function<void()> send);

  /// Waits until all is sent. It throws if anything failed.
  void drain();

  /// Gives up what has not been sent.
  void stop() { workers_.stop(); }

 private:
  void wait_until(const std::function<bool()>& is_ready, std::unique_lock<std::mutex>& lock);

  size_t unsent_ = 0;
  std::exception_ptr failure_;
  Workers workers_;
};

}  // namespace ckavg::objects
