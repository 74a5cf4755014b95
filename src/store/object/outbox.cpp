#include "store/object/outbox.h"

#include <condition_variable>
#include <memory>

#include "base/context.h"

namespace ckavg::objects {
namespace {

// All outboxes share this state. The mutex also guards each outbox's own members.
std::mutex outbox_mutex;
std::condition_variable outbox_changed;
uint64_t bytes_in_outboxes = 0;

}  // namespace

void Outbox::wait_until(const std::function<bool()>& is_ready, std::unique_lock<std::mutex>& lock) {
  const auto has_ended = [&] { return failure_ || is_ready(); };
  while (!outbox_changed.wait_for(lock, std::chrono::milliseconds(100), has_ended)) {
    lock.unlock();
    check_stop();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Outbox::post(uint64_t bytes, std::function<void()> send) {
  const uint64_t room = current_context().buffer / 2;
  std::unique_lock lock(outbox_mutex);
  wait_until([&] { return bytes_in_outboxes == 0 || bytes_in_outboxes + bytes <= room; }, lock);
  bytes_in_outboxes += bytes;
  ++unsent_;
  lock.unlock();
  // The reserved bytes are released when the task is destroyed, whether it ran or was dropped.
  const std::shared_ptr<void> ticket(nullptr, [this, bytes](void* /*none*/) {
    const std::scoped_lock returning(outbox_mutex);
    bytes_in_outboxes -= bytes;
    --unsent_;
    outbox_changed.notify_all();
  });
  workers_.add([this, ticket, send = std::move(send)] {
    try {
      send();
    } catch (...) {
      const std::scoped_lock failing(outbox_mutex);
      if (!failure_) failure_ = std::current_exception();
    }
  });
}

void Outbox::drain() {
  std::unique_lock lock(outbox_mutex);
  wait_until([&] { return unsent_ == 0; }, lock);
}

}  // namespace ckavg::objects
