#include "store/store.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "store/local/local_store.h"

namespace ckavg {
namespace {

std::mutex mounts_mutex;
std::map<std::string, Store*, std::less<>> mounts;

// Empty for a local path.
std::string_view scheme_of(const Location& location) {
  const std::string_view text = location.native();
  const size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789");
  return end != std::string_view::npos && text.substr(end).starts_with("://") ? text.substr(0, end)
                                                                              : "";
}

}  // namespace

bool is_url(const Location& location) { return !scheme_of(location).empty(); }

Store& store_of(const Location& location) {
  const std::string_view scheme = scheme_of(location);
  if (scheme.empty()) return local_store();
  const std::scoped_lock lock(mounts_mutex);
  if (const auto found = mounts.find(scheme); found != mounts.end()) return *found->second;
  fail(ErrorKind::unsupported, "{} is a URL, and ckavg needs local or mounted files",
       quote(location.native()));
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
