// Makes HTTP requests: limits how many are in flight, retries failures, and follows redirects.
//
// No message ever shows a URL that was sent, since the URL may be signed. Messages show the
// location that the user gave.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ckavg/error.h"
#include "store/http/transport.h"

namespace ckavg::http {

/// The most pages of a listing. Pages may be empty, so the limit on names does not bound their
/// number.
constexpr size_t kMostPages = 20'000;

/// What a request is for. Error messages start with it, as in "cannot read 's3://bucket/key'".
struct Purpose {
  std::string_view action;
  std::string_view location;

  [[nodiscard]] std::string message(std::string_view why) const;

  [[noreturn]] void fail(Cause cause, std::string_view why) const;

  /// Throws a generic Error for a failed response, when the caller has no more specific message.
  [[noreturn]] void fail(const Response& response) const;
};

/// Sends the request once, and first waits if too many are in flight. A failed exchange is reported
/// in the response. Throws on an interrupt, a bad setting, or a transport that cannot be loaded.
Response attempt(Request request);

/// Like `attempt`, but adds `credentials` as a header unless it is empty.
Response attempt_with(Request request, const std::string& credentials);

/// Like `attempt_with`, but follows redirects. Sends `credentials` only to the origin of the
/// request's first URL. Sets `request.url` to the URL that finally answered.
Response attempt_following(Request& request, const std::string& credentials);

/// Follows redirects as `attempt_following` does, starting from the `response` to `request`.
Response follow(Request& request, Response response, const std::string& credentials);

bool is_transient(const Response& response);

/// Exponential backoff between the attempts at one request.
class Backoff {
 public:
  explicit Backoff(Purpose purpose) : purpose_(purpose) {}

  /// Waits until it is time to try again. Throws if there have been too many attempts.
  void after(const Response& failed);

  /// Restarts the count of failures. Call this when an attempt made progress before it failed.
  void reset() { failures_ = 0; }

 private:
  Purpose purpose_;
  int64_t failures_ = 0;
};

/// Calls `make_attempt` until the response is not a transient failure, and returns that response.
/// Throws after too many attempts.
Response with_retries(Purpose purpose, const std::function<Response()>& make_attempt);

}  // namespace ckavg::http
