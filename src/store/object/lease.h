// A lease is a lock in a bucket: an object that is created only if it does not exist. The object
// names its holder, who rewrites it every few seconds. Another process may take the lease over once
// the holder is known to be dead, or has not renewed for a minute. A holder that was only stalled
// can thus lose the lease at any moment.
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

/// Holds the lock until this object is destroyed or the lock is lost. Any thread may call any
/// method.
class Lease {
 public:
  /// Acquires the lock. While another process holds it, `waiting` is called repeatedly, and may
  /// throw to give up.
  Lease(Bucket& bucket, std::string key, const std::function<void()>& waiting);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  /// Asks the server, and throws unless the lock has been ours all along. Renews the lock if less
  /// than half of its lifetime is left.
  void confirm();

  /// Like `confirm`, but asks the server only if a renewal is overdue by the local clock.
  void check();

  /// Whether the server has shown that the lock is no longer ours. A lost lock is never regained.
  [[nodiscard]] bool is_lost() const { return is_lost_; }

  /// Whether the lock was taken over from a holder that never released it. That holder's requests
  /// may still be in flight.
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
  std::string holder_;  // PROCESS and WORD, the first two fields of the lock's text.
  bool is_taken_over_ = false;
  std::atomic<bool> is_lost_ = false;
  std::atomic<Clock::time_point> renewed_at_;

  std::mutex renewing_;
  uint64_t count_ = 0;
  Workers renewer_;
};

/// Returns 32 random hexadecimal digits, which no other process or call will generate.
std::string unique_word();

}  // namespace ckavg::objects
