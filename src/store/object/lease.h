// A lock in a bucket is an object that is created only if there is none. It names its holder, who
// writes it again every few seconds. It may be taken over once its holder is known to be dead, or
// has not written it for a minute. A holder that was only stalled can thus lose it at any moment.
//
// The object's text is "PROCESS WORD v2 COUNT". PROCESS is the holder's `os::process_token`, WORD
// is random, and COUNT numbers the renewals. Version 1 has only the first two fields. The count
// gives each renewal an ETag of its own, so that a takeover fails if a renewal came first.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "store/object/bucket.h"
#include "store/workers.h"

namespace ckavg::objects {

/// Holds the lock until it is destroyed or lost. Any thread may call any of its functions.
class Lease {
 public:
  /// While another has the lock, `waiting` is called again and again, and may throw.
  Lease(Bucket& bucket, std::string key, const std::function<void()>& waiting);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  /// Asks the server. It throws unless the lock has been ours all along, and has at least half of
  /// its life left.
  void confirm();

  /// The same, but it asks only if the last renewal is overdue by this machine's clock.
  void check();

  /// Whether the server has shown that the lock is no longer ours. That is final.
  [[nodiscard]] bool is_lost() const { return is_lost_; }

  /// Whether an earlier holder never released the lock. Its requests may still be on their way.
  [[nodiscard]] bool is_taken_over() const { return is_taken_over_; }

 private:
  // Unlike the steady clock, this one runs on while the machine is suspended.
  using Clock = std::chrono::system_clock;

  void acquire(const std::function<void()>& waiting);
  void test_conditions();
  void renew();
  void keep_renewing();
  LockObject read_own();
  [[nodiscard]] bool write(const std::optional<Version>& seen);
  [[nodiscard]] bool is_own(const std::optional<LockObject>& found) const;
  [[noreturn]] void fail_as_rejected() const;
  [[noreturn]] void fail_as_lost() const;

  Bucket& bucket_;
  std::string key_;
  std::string holder_;  // The first two fields of the text.
  bool is_taken_over_ = false;
  std::atomic<bool> is_lost_ = false;
  std::atomic<Clock::time_point> renewed_at_;

  std::mutex renewing_;
  uint64_t count_ = 0;
  Workers renewer_;
};

/// Text that no other process or call will come up with.
std::string unique_word();

}  // namespace ckavg::objects
