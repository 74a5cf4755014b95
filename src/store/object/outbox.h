#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>

#include "store/workers.h"

namespace ckavg::objects {

/// A queue that sends the parts of uploads in the background. All outboxes together hold at most
/// half of `Context::buffer`, or one part if that is larger.
class Outbox {
 public:
  ~Outbox() { stop(); }

  /// Waits for room for `bytes`, and then starts `send`. Throws if an earlier send has failed.
  void post(uint64_t bytes, std::function<void()> send);

  /// Waits until everything is sent. Throws if any send failed.
  void drain();

  /// Drops the queued sends, and interrupts those in progress.
  void stop() { workers_.stop(); }

 private:
  void wait_until(const std::function<bool()>& is_ready, std::unique_lock<std::mutex>& lock);

  size_t unsent_ = 0;
  std::exception_ptr failure_;
  Workers workers_;
};

}  // namespace ckavg::objects
