#include "store/store.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "store/http/web_store.h"
#include "store/hub/hub_cache.h"
#include "store/hub/hub_store.h"
#include "store/local/local_store.h"
#include "store/s3/s3_store.h"

namespace ckavg {
namespace {

std::mutex mounts_mutex;
std::map<std::string, Store*, std::less<>> mounts;

const std::map<std::string_view, Store& (*)()> kRemoteStores = {{"s3", s3::s3_store},
                                                                {"hf", hub::hub_store},
                                                                {"https", http::web_store},
                                                                {"http", http::web_store}};

// Empty for a local path.
std::string_view scheme_of(const Location& location) {
  const std::string_view text = location.native();
  const size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789");
  if (end == std::string_view::npos) return "";
  // Taking a URL's parent and joining it again leaves one slash or none, and so does Python's Path.
  const std::string_view rest = text.substr(end);
  const bool is_shortened =
      (rest == ":" || rest.starts_with(":/")) && kRemoteStores.contains(text.substr(0, end));
  return rest.starts_with("://") || is_shortened ? text.substr(0, end) : "";
}

}  // namespace

bool is_url(const Location& location) { return !scheme_of(location).empty(); }

Store& store_of(const Location& location) {
  const std::string_view scheme = scheme_of(location);
  if (scheme.empty()) return local_store();
  const std::scoped_lock lock(mounts_mutex);
  if (const auto found = mounts.find(scheme); found != mounts.end()) return *found->second;
  if (const auto found = kRemoteStores.find(scheme); found != kRemoteStores.end())
    return found->second();
  fail(ErrorKind::unsupported,
       "ckavg reads s3://, hf:// and https://, but not {}://. Mount that store or, if it speaks "
       "S3's protocol, use s3:// with AWS_ENDPOINT_URL",
       scheme);
}

Location without_secrets(const Location& location) {
  return is_one_of(scheme_of(location), {"https", "http"}) ? http::alias_of(location) : location;
}

Location as_input(const Location& named) { return hub::default_snapshot(without_secrets(named)); }

void refresh_stores() {
  for (const auto& [scheme, store] : kRemoteStores) store().refresh();
}

StoreScope::StoreScope(const RunOptions& options)
    : context_({.buffer = options.buffer, .should_stop = options.should_stop}) {
  refresh_stores();
}

void mount(const std::string& scheme, Store* store) {
  const std::scoped_lock lock(mounts_mutex);
  mounts.erase(scheme);
  if (store != nullptr) mounts.emplace(scheme, store);
}

bool is_as_seen(const Snapshot& now, const Snapshot& seen, const std::vector<std::string>& kept) {
  const std::set<std::string_view> may_change(kept.begin(), kept.end());
  return std::ranges::equal(now, seen, [&](const auto& a, const auto& b) {
    return a.first == b.first && (a.second == b.second || may_change.contains(a.first));
  });
}

}  // namespace ckavg
