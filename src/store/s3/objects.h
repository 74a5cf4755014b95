// A bucket's objects as files and folders. A folder is a prefix that some key has.
#pragma once

#include <string>

#include "store/s3/bucket.h"

namespace ckavg::s3 {

/// The lease of whoever is publishing a folder. It stands in that folder, and is never listed.
constexpr const char* kPublishingLease = ".ckavg-publishing";

struct Place {
  Bucket& bucket;
  std::string key;  ///< Empty for the bucket itself.

  [[nodiscard]] std::string prefix() const { return key.empty() ? "" : key + '/'; }
  [[nodiscard]] std::string url() const { return bucket.url_of(key); }

  /// That of a file in a snapshot of this place.
  [[nodiscard]] std::string key_of(const std::string& name) const {
    return name.empty() ? key : prefix() + name;
  }

  /// These two ask the server. To keys that may not list, S3 says "denied" for whatever is missing.
  /// So once the keys have been let in anywhere in the bucket, that counts as absent.
  [[nodiscard]] Status examine() const;
  [[nodiscard]] Snapshot snapshot() const;

  [[nodiscard]] Status as_file(const Version& version) const;
  [[nodiscard]] Status as_folder() const;
};

/// False for a lease, and for the marker that some tools leave for a folder. Also for a key such as
/// "a/../b", which no URL can name: a request for it would reach another object.
bool is_file_name(const std::string& name);

}  // namespace ckavg::s3
