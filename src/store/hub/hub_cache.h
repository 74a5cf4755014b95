// The folder in which huggingface_hub keeps what it has downloaded:
//
//   models--ORG--NAME/refs/BRANCH          the commit that the branch was at
//                     blobs/HASH           a file's bytes
//                     snapshots/COMMIT/    the repository's files, as links to the blobs
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/store.h"

namespace ckavg::hub {

/// Where its token is too.
Location home_folder();

/// `kind` is "models", "datasets" or "spaces", and `name` is "org/name". It may not exist.
Location cached_repository(const std::string& kind, const std::string& name);

/// The snapshot of a commit, or of a name such as "main" or "refs/pr/1", if the repository's
/// `folder` has it.
std::optional<Location> cached_snapshot(const Location& folder, const std::string& revision);

/// The branches whose snapshots are there. None unless `folder` is a repository's in a cache.
std::vector<Revision> cached_revisions(const Location& folder);

/// For a repository's folder in a cache, its snapshot of "main", or else its only one. Any other
/// location is given back as it is.
Location default_snapshot(const Location& location);

}  // namespace ckavg::hub
