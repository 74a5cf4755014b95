// A cache for credentials that expire, which fetches new ones ahead of time.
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

/// `Credential` must have a member `expires`, in seconds since 1970, or INT64_MAX for never. Any
/// thread may call any method.
template <typename Credential>
class Renewing {
 public:
  /// `fetch` returns nullopt if the user has no credentials, and throws if their source fails.
  explicit Renewing(std::function<std::optional<Credential>()> fetch) : fetch_(std::move(fetch)) {}

  /// Returns the credential, and renews it first if that is due. If a renewal fails, the cached
  /// credential is used until it expires. Once there has been a credential, this never returns
  /// nullopt, since requests would then continue anonymously.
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

  /// Call this when the server has rejected `used`. Returns whether `current` has a different
  /// credential to try.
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
    // All requests wait for the renewal, so make only a few attempts while the old credential is
    // valid.
    Context context = current_context();
    context.is_tidying_up |= is_valid();
    const ContextScope scope(std::move(context));
    std::optional<Credential> fresh = fetch_();
    if (!fresh && held_) {
      throw Error(ErrorKind::io, "the credentials have expired, and their source gives no new ones",
                  Cause::denied);
    }
    held_ = std::move(fresh);
    // Renew five minutes early, or halfway through a short lifetime. Keys that never expire are
    // also read again from time to time, since a program may rotate them in their file.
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
