#include "store/store.h"

#include <algorithm>
#include <cctype>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "store/gcs/gcs_store.h"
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
                                                                {"gs", gcs::gcs_store},
                                                                {"hf", hub::hub_store},
                                                                {"https", http::web_store},
                                                                {"http", http::web_store}};

constexpr std::string_view kAzureAdvice =
    "Mount the container with blobfuse2, copy it with azcopy, or give each file as an https:// URL "
    "with a SAS token";

// The advice to give for each URL scheme that other tools support and ckavg does not.
const std::map<std::string_view, std::string_view> kAdviceByScheme = {
    {"az", kAzureAdvice},           {"azure", kAzureAdvice},      {"abfs", kAzureAdvice},
    {"abfss", kAzureAdvice},        {"wasb", kAzureAdvice},       {"wasbs", kAzureAdvice},
    {"s3a", "Write it as s3://"},   {"s3n", "Write it as s3://"}, {"gcs", "Write it as gs://"},
    {"file", "Give the path alone"}};

// Returns the URL's scheme in lower case, or "" for a local path.
std::string scheme_of(const Location& location) {
  const std::string_view text = location.native();
  const auto end = std::ranges::find_if_not(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.';
  });
  const std::string_view rest(end, text.end());
  if (rest != ":" && !rest.starts_with(":/")) return "";
  std::string scheme = lowercase({text.begin(), end});
  // A known scheme needs no "//", because taking a URL's parent and joining it again leaves one
  // slash or none, and so does Python's Path.
  const bool is_known = kRemoteStores.contains(scheme) || kAdviceByScheme.contains(scheme);
  return rest.starts_with("://") || is_known ? scheme : "";
}

}  // namespace

bool is_url(const Location& location) { return !scheme_of(location).empty(); }

Store& store_of(const Location& location) {
  const std::string scheme = scheme_of(location);
  if (scheme.empty()) return local_store();
  const std::scoped_lock lock(mounts_mutex);
  if (const auto found = mounts.find(scheme); found != mounts.end()) return *found->second;
  if (const auto found = kRemoteStores.find(scheme); found != kRemoteStores.end())
    return found->second();
  const auto known = kAdviceByScheme.find(scheme);
  fail(ErrorKind::unsupported, "ckavg reads s3://, gs://, hf:// and https://, but not {}://. {}",
       scheme,
       known != kAdviceByScheme.end()
           ? known->second
           : "Mount that store or, if it speaks S3's protocol, use s3:// with AWS_ENDPOINT_URL");
}

Location without_secrets(const Location& location) {
  const std::string scheme = scheme_of(location);
  if (!is_one_of(scheme, {"https", "http"})) return location;
  return http::alias_of(scheme + location.native().substr(scheme.size()));
}

Location as_input(const Location& named) { return hub::default_snapshot(without_secrets(named)); }

void refresh_stores() {
  for (const auto& [scheme, store] : kRemoteStores) store().refresh();
}

StoreScope::StoreScope(const RunOptions& options)
    : context_({.buffer = options.buffer, .should_stop = options.should_stop}) {
  refresh_stores();
}

Context caching_in(std::shared_ptr<DownloadCache> cache) {
  Context context = current_context();
  context.downloads = std::move(cache);
  return context;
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
