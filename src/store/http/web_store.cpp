#include "store/http/web_store.h"

#include <map>
#include <mutex>

#include "base/pattern.h"
#include "store/http/read_only_store.h"
#include "store/http/remote_file.h"

namespace ckavg::http {
namespace {

// A URL with a query or a password is replaced by an alias, "https://signed@host/path". Two URLs
// that differ only in the hidden part may be different files, so the second alias is
// "https://signed-2@host/path". `aliases` maps each alias to its full URL.
std::mutex aliases_mutex;
std::map<Location, std::string> aliases;

bool is_alias(const Location& location) {
  static const Pattern alias(R"(https?:/+signed(-\d+)?@[^?#]*)");
  return alias.match(location.native().substr(0, 40)).has_value();
}

// Returns the URL to request for `location`. Returns "" for an alias that this process did not
// create, such as the name of a file beside a signed one.
std::string url_of(const Location& location) {
  const Location named = without_secrets(location);
  if (!is_alias(named)) return normal_url(named);
  const std::scoped_lock lock(aliases_mutex);
  const auto found = aliases.find(normal_url(named));
  return found == aliases.end() ? "" : found->second;
}

class WebFile final : public Link {
 public:
  // People paste addresses with spaces and accents, as a browser shows them.
  explicit WebFile(const std::string& url) : Link(percent_encode(url, "%/:?#[]@!$&'()*+,;="), "") {}

  [[noreturn]] void refuse(Purpose purpose, const Response& response) override {
    if (response.status == 404 || response.status == 410) {
      purpose.fail(Cause::missing, "the server has no such file. A URL must name one file");
    }
    if (response.status == 401 || response.status == 403) {
      purpose.fail(Cause::denied,
                   "the server denies access. If the URL is signed, it may have expired. For a "
                   "private model on the Hub, use hf://");
    }
    purpose.fail(response);
  }
};

class WebStore final : public ReadOnlyStore {
 public:
  Status stat(const Location& location) override {
    const Location key = normal_url(without_secrets(location));
    std::unique_lock lock(mutex_);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    lock.unlock();
    const Status status = examine(key);
    lock.lock();
    return known_[key] = status;
  }

  std::vector<Listed> list(const Location& folder) override {
    fail(ErrorKind::unsupported, "a web server gives no list of what is in {}. Name each file",
         quote(without_secrets(folder).native()));
  }

  Snapshot snapshot(const Location& location) override {
    const Status status = examine(location);
    return status.kind == Status::Kind::file ? Snapshot{{"", status.version}} : Snapshot();
  }

  SourcePtr open(const Location& file) override {
    const std::string label = without_secrets(file);
    const std::string url = url_of(file);
    if (url.empty()) {
      Purpose{"open", label}.fail(
          Cause::missing, "ckavg does not store a URL's signature or password. Give the whole URL");
    }
    return open_remote(label, std::make_unique<WebFile>(url));
  }

  void refresh() override {
    const std::scoped_lock lock(mutex_);
    known_.clear();
  }

 private:
  // Buckets and CDNs answer "denied" for a missing file, so a denial counts as absent here. `open`
  // tells the user whether the file was missing or denied.
  static Status examine(const Location& location) {
    const std::string url = url_of(location);
    if (!contains(path_of(location), "/") && !is_alias(location)) return {};
    if (url.empty()) return {};
    WebFile file(url);
    const std::string label = without_secrets(location);
    const Purpose purpose{"open", label};
    const Response response = with_retries(purpose, [&] {
      return file.attempt({.headers = {"Range: bytes=0-0"}, .longest_body = uint64_t{64} << 10U});
    });
    if (response.status / 100 == 4 && response.status != 416) return {};
    if (response.status / 100 != 2 && response.status != 416) purpose.fail(response);
    const std::string range = response.header("content-range");
    const auto size = parse_integer(range.empty() ? response.header("content-length")
                                                  : range.substr(range.rfind('/') + 1));
    return {.kind = Status::Kind::file,
            .version = file.version_in(response, static_cast<uint64_t>(size.value_or(0))),
            .identity = normal_url(label)};
  }

  std::mutex mutex_;
  std::map<Location, Status> known_;
};

}  // namespace

Store& web_store() {
  static WebStore store;
  return store;
}

Location alias_of(const std::string& url) {
  const size_t start = std::min(url.find_first_not_of('/', url.find(':') + 1), url.size());
  const std::string rest = url.substr(start, url.find_first_of("?#", start) - start);
  const size_t at = rest.rfind('@', rest.find('/'));
  const bool has_query = start + rest.size() < url.size();
  if (!has_query && (at == std::string::npos || is_alias(url))) return url;

  const std::string scheme = url.substr(0, url.find(':'));
  const std::string whole = scheme + "://" + url.substr(start);
  const std::scoped_lock lock(aliases_mutex);
  for (int number = 1;; ++number) {
    const std::string mark = number == 1 ? "signed" : fmt::format("signed-{}", number);
    const Location alias = normal_url(fmt::format("{}://{}@{}", scheme, mark, rest.substr(at + 1)));
    if (aliases.emplace(alias, whole).first->second == whole) return alias;
  }
}

}  // namespace ckavg::http
