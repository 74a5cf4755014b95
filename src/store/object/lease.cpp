#include "store/object/lease.h"

#include <fmt/format.h>

#include <random>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "store/http/url.h"

namespace ckavg::s3 {
namespace {

constexpr double kRenewalSeconds = 10;
constexpr std::chrono::seconds kLeaseLife{60};

// Both times are the server's, so the machines' clocks need not agree.
std::optional<std::chrono::seconds> age_of(const http::Response& lease) {
  const std::optional<int64_t> written = http::parse_time(lease.header("last-modified"));
  const std::optional<int64_t> now = http::parse_time(lease.header("date"));
  if (!written || !now) return std::nullopt;
  return std::chrono::seconds(*now - *written);
}

// Tells when another's lease may be taken over.
class LeaseObserver {
 public:
  bool is_abandoned(const http::Response& lease) {
    const auto now = std::chrono::steady_clock::now();
    if (lease.body != text_) {
      text_ = lease.body;
      unchanged_since_ = now;
    }
    // Where the server gives no times, the wait for a renewal has to be timed here.
    const std::optional<std::chrono::seconds> age = age_of(lease);
    return (age ? *age > kLeaseLife : now - unchanged_since_ > kLeaseLife) ||
           os::liveness_of(text_.substr(0, text_.find(' '))) == os::Liveness::dead;
  }

 private:
  std::string text_;
  std::chrono::steady_clock::time_point unchanged_since_ = std::chrono::steady_clock::now();
};

}  // namespace

std::string unique_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Lease::Lease(Bucket& bucket, std::string key, const std::function<void()>& waiting)
    : bucket_(bucket), key_(std::move(key)), holder_(os::process_token() + ' ' + unique_word()) {
  acquire(waiting);
  renewer_.add([this] { keep_renewing(); });
}

Lease::~Lease() {
  renewer_.stop();
  if (is_lost_) return;
  const ContextScope tidying(Context::for_tidying_up());
  try {
    // Many servers ignore the condition on a deletion, so each attempt looks first.
    http::persist({"unlock", bucket_.url_of(key_)}, [&] {
      http::Response found = bucket_.attempt({.key = key_});
      if (!is_own(found)) return found;
      Call call{.key = key_,
                .request = {.method = "DELETE", .headers = {condition_of(version_of(found, 0))}}};
      return bucket_.attempt_adapting(call);
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it lapses by itself.
  }
}

// Reading first also keeps others out on a server that has no conditional writes.
void Lease::acquire(const std::function<void()>& waiting) {
  constexpr int kMostConflicts = 10;
  LeaseObserver observer;
  // Losing a race shows as another's lease at the next look. Conflicts with no such holder in
  // between mean that the server will never accept the condition.
  for (int conflicts = 0; conflicts < kMostConflicts;) {
    const http::Response found = bucket_.send("lock", {.key = key_});
    if (is_own(found)) return;  // The answer to the last write was lost.
    // Without leave to list, a missing object is denied. Writing then shows which it was.
    const bool is_free = error_code(found) == "NoSuchKey" || found.status == 403;
    if (!is_free && !found.is_ok()) bucket_.refuse("lock", key_, found);
    if (!is_free && !observer.is_abandoned(found)) {
      conflicts = 0;
      waiting();
      pause_for(0.2);
      continue;
    }
    is_taken_over_ = is_taken_over_ || !is_free;
    renewed_at_ = Clock::now();
    const http::Response written =
        write(is_free ? std::nullopt : std::optional(version_of(found, 0)));
    if (written.is_ok()) return;
    if (!is_conflict(written) || found.status == 403) bucket_.refuse("lock", key_, written);
    pause_for(0.02 * conflicts++);
  }
  http::Purpose{"lock", bucket_.url_of(key_)}.fail(
      Cause::other,
      "nobody holds the lock, but the server rejects every conditional write of it. If that object "
      "exists and no ckavg is at work there, delete it");
}

http::Response Lease::write(const std::optional<Version>& seen) {
  const std::string text = fmt::format("{} v2 {}", holder_, count_++);
  return bucket_.send(
      "lock",
      {.key = key_, .request = {.method = "PUT", .headers = {condition_of(seen)}, .body = text}});
}

bool Lease::is_own(const http::Response& found) const {
  return found.is_ok() && found.body.starts_with(holder_);
}

void Lease::fail_as_lost() const {
  fail(
      ErrorKind::io,
      "the lock {} was taken over or deleted, so this command stopped writing. Another ckavg takes "
      "a lock over if its holder is stalled or cut off for a minute",
      quote(bucket_.url_of(key_)));
}

http::Response Lease::read_own() {
  if (is_lost_) fail_as_lost();
  http::Response found = bucket_.send("lock", {.key = key_});
  if (is_own(found)) return found;
  if (!found.is_ok() && error_code(found) != "NoSuchKey") bucket_.refuse("lock", key_, found);
  is_lost_ = true;
  fail_as_lost();
}

void Lease::renew() {
  const std::scoped_lock lock(renewing_);
  const Clock::time_point started = Clock::now();
  const Version seen = version_of(read_own(), 0);
  const http::Response written = write(seen);
  // A conflict is either a takeover, or a repetition of a write whose answer was lost.
  const bool has_landed =
      written.is_ok() || (is_conflict(written) && version_of(read_own(), 0).tag != seen.tag);
  if (!has_landed) bucket_.refuse("lock", key_, written);
  renewed_at_ = started;
}

void Lease::keep_renewing() {
  while (!is_lost_ && !current_context().should_stop()) {
    try {
      pause_for(kRenewalSeconds);
      // If it were cut short, it could land after the deletion, and bring the lease back.
      const ContextScope whole(Context::for_tidying_up());
      renew();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next one may succeed.
    }
  }
}

void Lease::confirm() {
  if (age_of(read_own()) > kLeaseLife / 2) renew();
  check();  // The answer itself may have been held up.
}

void Lease::check() {
  if (is_lost_) fail_as_lost();
  if (std::chrono::abs(Clock::now() - renewed_at_.load()) > kLeaseLife / 2) renew();
}

}  // namespace ckavg::s3
