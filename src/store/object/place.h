// A bucket's objects as files and folders. A folder is a prefix that some key has.
#pragma once

#include <string>

#include "store/object/bucket.h"

namespace ckavg::objects {

/// The lease of whoever is publishing a folder. It stands in that folder, and is never listed.
constexpr const char* kPublishingLease = ".ckavg-publishing";

/// How the name of a staging folder starts. Such a folder holds a new output while the old one is
/// being replaced, and is never listed. The version of its layout and a random word follow.
constexpr std::string_view kStagingStem = ".ckavg-staging-";
constexpr std::string_view kStagingVersion = "v1-";

/// What is at a place. All parts are by names relative to that place.
struct Survey {
  Snapshot files;
  Snapshot staged;  ///< The objects in the place's own staging folders.
  Snapshot pieces;  ///< Those of uploads to anything below the place.
};

struct Place {
  Bucket& bucket;
  std::string key;  ///< Empty for the bucket itself.

  [[nodiscard]] std::string prefix() const { return key.empty() ? "" : key + '/'; }
  [[nodiscard]] std::string url() const { return bucket.url_of(key); }

  [[nodiscard]] Place parent() const { return {bucket, Location(key).parent_path()}; }

  /// That of a file in a snapshot of this place.
  [[nodiscard]] std::string key_of(const std::string& name) const {
    return name.empty() ? key : prefix() + name;
  }

  /// These three ask the server. To keys that may not list, S3 says "denied" for whatever is
  /// missing. So once the keys have been let in anywhere in the bucket, that counts as absent.
  [[nodiscard]] Status examine() const;
  [[nodiscard]] Survey survey() const;
  [[nodiscard]] Snapshot snapshot() const { return survey().files; }

  [[nodiscard]] Status as_file(const Version& version) const;
  [[nodiscard]] Status as_folder() const;
};

/// False for a lease, a piece or a staged file, and for the marker that some tools leave for a
/// folder. Also for a key such as "a/../b", which no URL can name: a request for it would reach
/// another object.
bool is_file_name(const std::string& name);

}  // namespace ckavg::objects
