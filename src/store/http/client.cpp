#include "store/http/client.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <random>

#include "base/context.h"
#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "store/files.h"
#include "store/http/url.h"
#include "store/workers.h"

namespace ckavg::http {
namespace {

using Fault = Response::Fault;

// Until some server has answered, a host that cannot be reached is more likely to be misspelt than
// to be down for a moment.
std::atomic<bool> has_had_answer = false;

// Holds one of the limited slots for requests in flight. The constructor waits for a free slot.
class RequestSlot {
 public:
  RequestSlot() {
    static const unsigned most = most_in_flight();
    std::unique_lock lock(mutex);
    while (!freed.wait_for(lock, std::chrono::milliseconds(100), [] { return taken < most; })) {
      lock.unlock();
      check_stop();
      lock.lock();
    }
    ++taken;
  }
  RequestSlot(const RequestSlot&) = delete;
  RequestSlot& operator=(const RequestSlot&) = delete;
  ~RequestSlot() {
    const std::scoped_lock lock(mutex);
    --taken;
    freed.notify_one();
  }

 private:
  static inline std::mutex mutex;
  static inline std::condition_variable freed;
  static inline unsigned taken = 0;
};

int64_t count_setting(const char* name, int64_t usual) {
  const std::string text = environment({name});
  const std::optional<int64_t> count = text.empty() ? usual : parse_integer(text);
  if (!count || *count < 1 || *count > 1'000'000) {
    fail(ErrorKind::usage, "{} takes a whole number from 1, not {}", name, quote(text));
  }
  return *count;
}

// Returns the path of the CA bundle, or "" if none is found. libcurl knows only where the bundle
// was on the machine that built libcurl.
std::string find_certificates() {
  std::string named = environment({"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"});
  if (!named.empty()) return named;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (is_file(file)) return file;
  }
  return {};
}

// Returns the seconds that the server asks us to wait, or 0 if it names no time. The Hugging Face
// Hub uses the header "RateLimit: ...;t=SECONDS".
double wait_asked_for(const Response& response) {
  static const Pattern reset(R"(.*[;, ]t=(\d{1,9}).*)");
  const std::string after = response.header("retry-after");
  if (const auto seconds = parse_number(after)) return *seconds;
  const auto then = parse_time(after);
  const auto now = parse_time(response.header("date"));
  if (then && now) return static_cast<double>(*then - *now);
  const auto groups = reset.match(response.header("ratelimit").substr(0, 200));
  return groups && response.status == 429 ? parse_number(groups->front()).value_or(0) : 0;
}

std::string describe(const Response& response) {
  if (response.fault != Fault::none) return response.reason;
  return fmt::format("the server answers with status {}{}", response.status,
                     response.status == 429 ? ", for too many requests" : "");
}

}  // namespace

std::string Purpose::message(std::string_view why) const {
  return fmt::format("cannot {} {}: {}", action, quote(location), why);
}

void Purpose::fail(Cause cause, std::string_view why) const {
  throw Error(ErrorKind::io, message(why), cause);
}

void Purpose::fail(const Response& response) const {
  if (response.fault == Fault::untrusted) {
    fail(Cause::other,
         "the server's certificate cannot be verified. If a private authority signed it, name "
         "that authority's certificate in CURL_CA_BUNDLE or, for S3, in AWS_CA_BUNDLE");
  }
  if (response.fault == Fault::too_long) fail(Cause::other, "the server sends more than was asked");
  const bool is_missing = response.status == 404 || response.status == 410;
  const bool is_denied = response.status == 401 || response.status == 403;
  fail(is_missing ? Cause::missing : is_denied ? Cause::denied : Cause::other, describe(response));
}

Response attempt(Request request) {
  if (request.certificates.empty() && request.url.starts_with("https")) {
    request.certificates = find_certificates();
  }
  request.patience_seconds = count_setting("CKAVG_TIMEOUT", request.patience_seconds);
  // The user's `should_stop` callback may throw, and an exception must not pass through libcurl.
  std::exception_ptr stop;
  request.should_stop = [&] {
    try {
      check_stop();
    } catch (...) {
      stop = std::current_exception();
    }
    return stop != nullptr;
  };
  const Transport& functions = transport();
  const RequestSlot slot;
  Response response = functions.exchange(request);
  if (stop) std::rethrow_exception(stop);
  if (response.status != 0) has_had_answer = true;
  if (response.fault == Fault::unreachable) {
    response.reason = fmt::format("{} ({})", response.reason, quote(origin_of(request.url)));
  }
  return response;
}

Response attempt_with(Request request, const std::string& credentials) {
  if (!credentials.empty()) request.headers.push_back(credentials);
  return attempt(std::move(request));
}

Response attempt_following(Request& request, const std::string& credentials) {
  return follow(request, attempt_with(request, credentials), credentials);
}

Response follow(Request& request, Response response, const std::string& credentials) {
  constexpr int kMostRedirections = 10;
  const std::string trusted = origin_of(request.url);
  for (int redirections = 0;; ++redirections) {
    if (response.redirect.empty() || response.status / 100 != 3) return response;
    if (origin_of(request.url).starts_with("https:") &&
        !origin_of(response.redirect).starts_with("https:")) {
      return {.fault = Fault::other, .reason = "the server redirects to an address without TLS"};
    }
    if (redirections == kMostRedirections) {
      return {.fault = Fault::other, .reason = "the server redirects again and again"};
    }
    request.url = response.redirect;
    response = attempt_with(request, origin_of(request.url) == trusted ? credentials : "");
  }
}

bool is_transient(const Response& response) {
  if (response.fault == Fault::transient || response.fault == Fault::unreachable) return true;
  constexpr auto kStatuses = std::to_array({408, 429, 500, 502, 503, 504});
  return std::ranges::count(kStatuses, response.status) > 0;
}

void Backoff::after(const Response& failed) {
  constexpr double kFirstPause = 0.1;
  constexpr double kLongestPause = 15;
  constexpr double kLongestWaitAskedFor = 600;
  const bool is_doubtful = failed.fault == Fault::unreachable && !has_had_answer;
  const bool is_brief = is_doubtful || current_context().is_tidying_up;
  const int64_t most = count_setting("CKAVG_ATTEMPTS", is_brief ? 4 : 10);
  const double asked = wait_asked_for(failed);
  if (++failures_ >= most || asked > kLongestWaitAskedFor) {
    purpose_.fail(Cause::transient,
                  fmt::format("{}. That was attempt {}", describe(failed), failures_));
  }
  // Add jitter, so that requests that failed together are not all retried together.
  std::random_device random;
  const double pause = std::min(kFirstPause * std::exp2(failures_ - 1), kLongestPause);
  pause_for(std::max(asked, 0.0) + std::uniform_real_distribution(pause / 2, pause)(random));
}

Response with_retries(Purpose purpose, const std::function<Response()>& make_attempt) {
  for (Backoff backoff(purpose);;) {
    Response response = make_attempt();
    if (!is_transient(response)) return response;
    backoff.after(response);
  }
}

}  // namespace ckavg::http
