// Presents a bucket's objects as files and folders. A folder is a prefix of at least one key.
#pragma once

#include <string>

#include "store/object/bucket.h"

namespace ckavg::objects {

/// The name of the lock object (see lease.h) that a writer holds while it publishes a folder. The
/// object is in that folder, and listings omit it.
constexpr const char* kPublishingLease = ".ckavg-publishing";

/// The prefix of a staging folder's name, which the layout's version and a random word follow. A
/// staging folder holds a new output while the old one is being replaced, and listings omit it.
constexpr std::string_view kStagingStem = ".ckavg-staging-";
constexpr std::string_view kStagingVersion = "v1-";

/// All the objects at a Place, by kind. Names are relative to the place.
struct PlaceContents {
  Snapshot files;
  Snapshot staged;  ///< The objects in the place's own staging folders.
  Snapshot pieces;  ///< The pieces (see pieces.h) of uploads to anything below the place.
};

/// A key in a bucket, which may name a file, a folder or nothing.
struct Place {
  Bucket& bucket;
  std::string key;  ///< Empty for the bucket itself.

  [[nodiscard]] std::string prefix() const { return key.empty() ? "" : key + '/'; }
  [[nodiscard]] std::string url() const { return bucket.url_of(key); }

  [[nodiscard]] Place parent() const { return {bucket, Location(key).parent_path()}; }

  /// Returns the key of the entry `name` in a snapshot of this place.
  [[nodiscard]] std::string key_of(const std::string& name) const {
    return name.empty() ? key : prefix() + name;
  }

  /// These three methods ask the server. If the credentials may not list, S3 answers "denied" for
  /// anything that is missing. So once any request to the bucket has succeeded, "denied" counts as
  /// absent.
  [[nodiscard]] Status examine() const;
  [[nodiscard]] PlaceContents survey() const;
  [[nodiscard]] Snapshot snapshot() const { return survey().files; }

  [[nodiscard]] Status as_file(const Version& version) const;
  [[nodiscard]] Status as_folder() const;
};

/// Whether `name` is an ordinary file's. Returns false for a lease, a piece or a staged file, and
/// for the marker that some tools leave for a folder. Also returns false for a key such as
/// "a/../b", which no URL can name: a request for that key would reach another object.
bool is_file_name(const std::string& name);

}  // namespace ckavg::objects
