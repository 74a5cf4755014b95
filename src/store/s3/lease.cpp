#include "store/s3/lease.h"

#include <fmt/format.h>

#include <random>

#include "base/context.h"
#include "base/text.h"
#include "os/platform.h"
#include "store/http/url.h"
#include "store/workers.h"

namespace ckavg::s3 {
namespace {

constexpr double kRenewalSeconds = 10;
constexpr int64_t kLifeSeconds = 60;

http::Response write(Bucket& bucket, const std::string& key, const std::string& text,
                     const std::optional<Version>& seen) {
  return bucket.send(
      "lock",
      {.key = key, .request = {.method = "PUT", .headers = {condition_of(seen)}, .body = text}});
}

// Both times are the server's, so the machines' clocks need not agree.
bool is_abandoned(const http::Response& lease) {
  const std::optional<int64_t> written = http::parse_time(lease.header("last-modified"));
  const std::optional<int64_t> now = http::parse_time(lease.header("date"));
  return (written && now && *now - *written > kLifeSeconds) ||
         os::liveness_of(split(lease.body, ' ').front()) == os::Liveness::dead;
}

class Lease {
 public:
  Lease(Bucket& bucket, std::string key, std::string text, Version version)
      : bucket_(bucket),
        key_(std::move(key)),
        text_(std::move(text)),
        version_(std::move(version)) {
    renewer_.add([this] { keep_renewing(); });
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    renewer_.stop();
    const ContextScope tidying(Context::for_tidying_up());
    try {
      static_cast<void>(bucket_.erase(key_, version_));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it lapses by itself.
    }
  }

 private:
  void keep_renewing() {
    while (!current_context().should_stop()) {
      try {
        pause_for(kRenewalSeconds);
        // If it were cut short, it could land after the deletion, and bring the lease back.
        const ContextScope whole(Context::for_tidying_up());
        const http::Response response = write(bucket_, key_, text_, version_);
        if (is_conflict(response)) return;
        if (response.is_ok()) version_ = version_of(response, text_.size());
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next one may succeed.
      }
    }
  }

  Bucket& bucket_;
  std::string key_;
  std::string text_;
  Version version_;
  Workers renewer_;
};

}  // namespace

std::string unique_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Lock take_lease(Bucket& bucket, const std::string& key, const std::function<void()>& waiting) {
  const std::string text = os::process_token() + ' ' + unique_word();
  // Reading first also keeps others out on a server that has no conditional writes.
  while (true) {
    http::Response held = bucket.send("lock", {.key = key});
    // Without leave to list, a missing object is denied. Writing then shows which it was.
    const bool is_free = error_code(held) == "NoSuchKey" || held.status == 403;
    if (!is_free && !held.is_ok()) bucket.refuse("lock", key, held);
    if (!is_free && held.body != text && !is_abandoned(held)) {
      waiting();
      pause_for(0.2);
      continue;
    }
    // It is ours already if the answer to our last write was lost.
    if (held.body != text) {
      const bool is_denied = held.status == 403;
      held = write(bucket, key, text, is_free ? std::nullopt : std::optional(version_of(held, 0)));
      if (is_conflict(held) && !is_denied) continue;
      if (!held.is_ok()) bucket.refuse("lock", key, held);
    }
    return std::make_shared<Lease>(bucket, key, text, version_of(held, text.size()));
  }
}

}  // namespace ckavg::s3
