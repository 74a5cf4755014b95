#include "store/object/lease.h"

#include <fmt/format.h>

#include <random>

#include "base/context.h"
#include "base/fail.h"
#include "base/text.h"
#include "os/platform.h"
#include "store/http/client.h"

namespace ckavg::objects {
namespace {

constexpr double kRenewalSeconds = 10;
constexpr std::chrono::seconds kLeaseLife{60};

// Decides when another holder's lease may be taken over.
class LeaseObserver {
 public:
  bool is_abandoned(const LockObject& lease) {
    const auto now = std::chrono::steady_clock::now();
    if (lease.text != text_) {
      text_ = lease.text;
      unchanged_since_ = now;
    }
    // If the server reports no times, measure locally how long the lease has gone without a
    // renewal.
    return (lease.age ? *lease.age > kLeaseLife : now - unchanged_since_ > kLeaseLife) ||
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
  if (bucket_.conditions() == Bucket::Conditions::untested) test_conditions();
  renewer_.add([this] { keep_renewing(); });
}

Lease::~Lease() {
  renewer_.stop();
  if (is_lost_) return;
  const ContextScope tidying(Context::for_tidying_up());
  try {
    const std::optional<LockObject> found = bucket_.read_lock(key_);
    if (is_own(found)) static_cast<void>(bucket_.erase(key_, found.value().version, {}));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it lapses by itself.
  }
}

// Reads the lock before writing it, which keeps others out even on a server that has no conditional
// writes.
void Lease::acquire(const std::function<void()>& waiting) {
  constexpr int kMostConflicts = 10;
  LeaseObserver observer;
  // After a lost race, the next read shows the winner's lease. Repeated conflicts with no such
  // holder in between mean that the server will never accept the condition.
  for (int conflicts = 0; conflicts < kMostConflicts;) {
    std::optional<LockObject> found;
    std::exception_ptr denial;
    try {
      found = bucket_.read_lock(key_);
    } catch (const Forbidden&) {
      // Without permission to list, reading a missing object is denied too. The write below shows
      // whether the lock was missing.
      denial = std::current_exception();
    }
    if (is_own(found)) return;  // Our last write succeeded, but its response was lost.
    if (found && !observer.is_abandoned(*found)) {
      conflicts = 0;
      waiting();
      pause_for(0.2);
      continue;
    }
    is_taken_over_ = is_taken_over_ || found;
    renewed_at_ = Clock::now();
    if (write(found ? std::optional(found->version) : std::nullopt)) return;
    if (denial) std::rethrow_exception(denial);
    pause_for(0.02 * conflicts++);
  }
  fail_as_rejected();
}

// Tests whether the server enforces conditional writes. The lock exists, so a create-only write
// must fail. One success could mean that the lock was lost and released meanwhile, but a second
// cannot.
void Lease::test_conditions() try {
  const bool is_ignored = write(std::nullopt) && write(std::nullopt);
  bucket_.note_conditions(is_ignored ? Bucket::Conditions::ignored : Bucket::Conditions::heeded);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the lock is held, and must be released.
}

bool Lease::write(const std::optional<Version>& seen) {
  return bucket_.write_lock(key_, fmt::format("{} v2 {}", holder_, count_++), seen);
}

bool Lease::is_own(const std::optional<LockObject>& found) const {
  return found && found->text.starts_with(holder_);
}

void Lease::fail_as_rejected() const {
  http::Purpose{"lock", bucket_.url_of(key_)}.fail(
      Cause::other,
      "nobody else holds the lock, but the server rejects every conditional write of it. If that "
      "object exists and no ckavg is at work there, delete it");
}

void Lease::fail_as_lost() const {
  fail(
      ErrorKind::io,
      "the lock {} was taken over or deleted, so this command stopped writing. Another ckavg takes "
      "a lock over if its holder is stalled or cut off for a minute",
      quote(bucket_.url_of(key_)));
}

LockObject Lease::read_own() {
  if (is_lost_) fail_as_lost();
  std::optional<LockObject> found = bucket_.read_lock(key_);
  if (is_own(found)) return std::move(found).value();
  is_lost_ = true;
  fail_as_lost();
}

void Lease::renew() {
  const std::scoped_lock lock(renewing_);
  const Clock::time_point started = Clock::now();
  const Version seen = read_own().version;
  // A conflict means either a takeover, or the retry of a write whose response was lost.
  if (!write(seen) && read_own().version.tag == seen.tag) fail_as_rejected();
  renewed_at_ = started;
}

void Lease::keep_renewing() {
  while (!is_lost_ && !current_context().should_stop()) {
    try {
      pause_for(kRenewalSeconds);
      // Do not interrupt a renewal. The write could then arrive after the lock is deleted, and
      // recreate the lock.
      const ContextScope whole(Context::for_tidying_up());
      renew();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next one may succeed.
    }
  }
}

void Lease::confirm() {
  if (read_own().age > kLeaseLife / 2) renew();
  check();  // The response itself may have been delayed.
}

void Lease::check() {
  if (is_lost_) fail_as_lost();
  if (std::chrono::abs(Clock::now() - renewed_at_.load()) > kLeaseLife / 2) renew();
}

}  // namespace ckavg::objects
