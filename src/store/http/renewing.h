// Credentials that expire, and are fetched again in good time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <functional>
#include <mutex>
#include <optional>

#include "base/context.h"
#include "ckavg/error.h"

namespace ckavg::http {

/// `Credential` has a member `expires`, in seconds since 1970, which is INT64_MAX for never. Any
/// thread may call any function.
template <typename Credential>
class Renewing {
 public:
  /// `fetch` gives nothing if the user has no credentials, and throws if their source fails.
  explicit Renewing(std::function<std::optional<Credential>()> fetch) : fetch_(std::move(fetch)) {}

  /// If a renewal fails, the credential in hand is used until it expires. Once there has been a
  /// credential, this never gives nothing, since requests would then go on without an identity.
  std::optional<Credential> current() {
    constexpr int64_t kPauseAfterFailure = 5;
    const std::scoped_lock lock(mutex_);
    if (std::time(nullptr) < renew_at_) return held_;
    try {
      renew();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted || !is_valid()) throw;
      renew_at_ = std::min(std::time(nullptr) + kPauseAfterFailure, held_.value().expires);
    }
    return held_;
  }

  /// For when the server has rejected `used`. True if `current` now gives another credential.
  bool replace(const Credential& used) {
    std::unique_lock lock(mutex_);
    if (held_ == used && rejected_ != used) renew_at_ = 0;
    rejected_ = used;
    lock.unlock();
    return current() != used;
  }

 private:
  [[nodiscard]] bool is_valid() const { return held_ && std::time(nullptr) < held_->expires; }

  void renew() {
    // All requests wait for this, so while they could go on without it, it makes few attempts.
    Context context = current_context();
    context.is_tidying_up |= is_valid();
    const ContextScope scope(std::move(context));
    std::optional<Credential> fresh = fetch_();
    if (!fresh && held_) {
      throw Error(ErrorKind::io, "the credentials have expired, and their source gives no new ones",
                  Cause::denied);
    }
    held_ = std::move(fresh);
    // Five minutes early, or halfway through a short life. Lasting keys are read again now and
    // then, since a program may rotate them in their file.
    const int64_t now = std::time(nullptr);
    const int64_t life = held_ && held_->expires != INT64_MAX ? held_->expires - now : 900;
    renew_at_ = now + std::max<int64_t>(life - std::min<int64_t>(life / 2, 300), 1);
  }

  std::function<std::optional<Credential>()> fetch_;
  std::mutex mutex_;
  std::optional<Credential> held_;
  std::optional<Credential> rejected_;
  int64_t renew_at_ = 0;
};

}  // namespace ckavg::http
