#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <memory>
#include <mutex>
#include <utility>

#include "store/http/module/module.h"

namespace ckavg::http {
namespace {

using Clock = std::chrono::steady_clock;
using Fault = Response::Fault;

// A pool of libcurl handles, which are reused because each keeps its connection open. Handles are
// never destroyed, since other threads may still be using them while the process exits.
class CurlHandlePool {
 public:
  static std::shared_ptr<CURL> take() {
    static auto* const all = new CurlHandlePool;
    const std::scoped_lock lock(all->mutex_);
    if (all->idle_.empty()) all->idle_.push_back(curl_easy_init());
    CURL* handle = all->idle_.back();
    all->idle_.pop_back();
    if (handle == nullptr) throw std::bad_alloc();
    return {handle, [](CURL* used) {
              curl_easy_reset(used);
              const std::scoped_lock returning(all->mutex_);
              all->idle_.push_back(used);
            }};
  }

 private:
  CurlHandlePool() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  std::mutex mutex_;
  std::vector<CURL*> idle_;
};

Fault fault_of(CURLcode code) {
  switch (code) {
    case CURLE_OK: return Fault::none;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: return Fault::unreachable;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE: return Fault::untrusted;
    case CURLE_WRITE_ERROR: return Fault::too_long;
    case CURLE_ABORTED_BY_CALLBACK: return Fault::stopped;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_SEND_FAIL_REWIND:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR: return Fault::transient;
    default: return Fault::other;
  }
}

class Exchange {
 public:
  explicit Exchange(const Request& request) : request_(request) {}

  Response run() && {
    set_up();
    const CURLcode code = curl_easy_perform(handle_.get());
    response_.fault = has_stalled_ ? Fault::transient : fault_of(code);
    response_.reason = has_stalled_ ? "the server stopped answering" : curl_easy_strerror(code);
    response_.status = status();
    for (curl_header* header = nullptr;
         (header = curl_easy_nextheader(handle_.get(), CURLH_HEADER, -1, header)) != nullptr;) {
      std::string name = header->name;
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
      response_.headers[name] = header->value;
    }
    const char* redirect = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response_.redirect = redirect;
    return std::move(response_);
  }

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle_.get(), option, value);
  }

  void add_header(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  void set_up() {
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    // Several connections carry more than one does, so use HTTP/1.1 and do not multiplex.
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_USERAGENT, "ckavg");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, 128L << 10U);
    set(CURLOPT_CONNECTTIMEOUT, request_.patience_seconds);
    if (!request_.certificates.empty()) set(CURLOPT_CAINFO, request_.certificates.c_str());
    if (request_.bypasses_proxy) set(CURLOPT_PROXY, "");
    set(CURLOPT_WRITEFUNCTION, &Exchange::receive);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, &Exchange::watch);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, 0L);

    // Let libcurl add Accept-Encoding, because it signs only the headers that we add. Google
    // rewrites this header before it checks the signature.
    set(CURLOPT_ACCEPT_ENCODING, "identity");
    set(CURLOPT_HTTP_CONTENT_DECODING, 0L);
    if (request_.method == "PUT" || request_.method == "POST") {
      set(CURLOPT_POSTFIELDS, request_.body.empty() ? "" : request_.body.data());
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
      const auto is_type = [](const std::string& line) {
        return line.starts_with("Content-Type:");
      };
      if (std::ranges::none_of(request_.headers, is_type)) {
        add_header("Content-Type: application/octet-stream");
      }
    }
    if (request_.method == "HEAD") set(CURLOPT_NOBODY, 1L);
    set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    for (const std::string& line : request_.headers) add_header(line);
    if (request_.signed_by) sign(*request_.signed_by);
    set(CURLOPT_HTTPHEADER, headers_.get());
  }

  void sign(const AwsKeys& keys) {
    set(CURLOPT_AWS_SIGV4, ("aws:amz:" + request_.region + ':' + request_.service).c_str());
    set(CURLOPT_USERNAME, keys.id.c_str());
    set(CURLOPT_PASSWORD, keys.secret.c_str());
    // An object has a CRC32 of its own, which costs far less than the signature's SHA-256.
    if (request_.service == "s3") add_header("x-amz-content-sha256: UNSIGNED-PAYLOAD");
    if (!keys.session_token.empty()) add_header("x-amz-security-token: " + keys.session_token);
  }

  [[nodiscard]] int status() const {
    long number = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &number);
    return static_cast<int>(number);
  }

  // libcurl's write callback. Returning less than `count` aborts the exchange.
  static size_t receive(char* bytes, size_t /*one*/, size_t count, void* exchange) {
    auto& self = *static_cast<Exchange*>(exchange);
    Response& response = self.response_;
    const std::span<char> into = self.request_.into;
    if (into.empty() || self.status() / 100 != 2) {
      if (count > self.request_.longest_body - response.body.size()) return 0;
      response.body.append(bytes, count);
    } else {
      if (count > into.size() - response.received) return 0;
      std::copy_n(bytes, count, into.data() + response.received);
      response.received += count;
    }
    return count;
  }

  // libcurl's progress callback, which runs whenever bytes move, and otherwise about once a second.
  // Aborts the exchange on a stall or an interrupt.
  static int watch(void* exchange, curl_off_t /*to_receive*/, curl_off_t received,
                   curl_off_t /*to_send*/, curl_off_t sent) {
    auto& self = *static_cast<Exchange*>(exchange);
    const Clock::time_point now = Clock::now();
    if (std::exchange(self.moved_, received + sent) != received + sent) self.moved_at_ = now;
    self.has_stalled_ = now - self.moved_at_ > std::chrono::seconds(self.request_.patience_seconds);
    if (self.has_stalled_) return 1;
    if (!self.request_.should_stop || now - self.asked_at_ < std::chrono::milliseconds(100))
      return 0;
    self.asked_at_ = now;
    return self.request_.should_stop() ? 1 : 0;
  }

  const Request& request_;
  Response response_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::shared_ptr<CURL> handle_ = CurlHandlePool::take();
  curl_off_t moved_ = 0;
  Clock::time_point moved_at_ = Clock::now();
  Clock::time_point asked_at_ = Clock::now();
  bool has_stalled_ = false;
};

}  // namespace

Response exchange(const Request& request) { return Exchange(request).run(); }

}  // namespace ckavg::http
