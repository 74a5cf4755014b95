// Making requests: how many at once, what is tried again, and where a redirection may lead.
//
// No message ever shows a URL that was sent, since that may be signed. Each shows the location that
// the user gave.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ckavg/error.h"
#include "store/http/transport.h"

namespace ckavg::http {

/// A listing's pages may be empty, so the limit on its names does not bound them.
constexpr size_t kMostPages = 20'000;

/// What a request is for, as in "cannot read 's3://bucket/key'".
struct Purpose {
  std::string_view action;
  std::string_view location;

  [[nodiscard]] std::string message(std::string_view why) const;

  [[noreturn]] void fail(Cause cause, std::string_view why) const;

  /// For a response that the caller has no better words for.
  [[noreturn]] void fail(const Response& response) const;
};

/// One attempt. It waits its turn if too many are in flight, and throws only if it is stopped.
Response attempt(Request request);

/// The same with one more header, unless `credentials` is empty.
Response attempt_with(Request request, const std::string& credentials);

/// The same, but it follows redirections. `credentials` goes only to the origin of
/// the request's own URL. That URL becomes the one that answered.
Response attempt_following(Request& request, const std::string& credentials);

/// Goes on from `response`, which answered `request`, for as long as there are redirections.
Response follow(Request& request, Response response, const std::string& credentials);

bool is_transient(const Response& response);

/// The pauses between the attempts at one request.
class Backoff {
 public:
  explicit Backoff(Purpose purpose) : purpose_(purpose) {}

  /// Waits until it is time to try again. If there have been too many attempts, it throws.
  void after(const Response& failed);

  /// For when an attempt has got somewhere before it failed.
  void reset() { failures_ = 0; }

 private:
  Purpose purpose_;
  int64_t failures_ = 0;
};

/// Makes attempts until one gives a response that is not transient.
Response persist(Purpose purpose, const std::function<Response()>& make_attempt);

}  // namespace ckavg::http
