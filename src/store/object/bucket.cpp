#include "store/object/bucket.h"

#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "store/http/client.h"

namespace ckavg::objects {

Listing Bucket::list(const std::string& prefix, Depth depth) {
  const std::string url = url_of(prefix);
  Listing listing;
  std::set<std::string> tokens;
  for (std::string token;;) {
    Page page = list_page(prefix, depth, token);
    for (auto& [key, version] : page.objects) {
      if (key.starts_with(prefix)) listing.objects[key.substr(prefix.size())] = std::move(version);
    }
    for (const std::string& folder : page.prefixes) {
      if (!folder.starts_with(prefix)) continue;
      const std::string rest = folder.substr(prefix.size());
      listing.folders.push_back(rest.substr(0, rest.find('/')));
    }
    in_file(url, [&] { limits::kListing.check(listing.objects.size() + listing.folders.size()); });
    token = page.next_token;
    listing.is_whole = token.empty();
    // A page may be empty, where a versioned bucket has many deleted objects.
    const bool has_enough =
        depth == Depth::first_page || (depth == Depth::first_object && !listing.objects.empty());
    if (listing.is_whole || has_enough) return listing;
    if (!tokens.insert(token).second || tokens.size() >= http::kMostPages) {
      http::Purpose{"list", url}.fail(Cause::other, "the listing never ends");
    }
  }
}

}  // namespace ckavg::objects
