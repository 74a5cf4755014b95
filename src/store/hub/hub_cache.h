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

/// Returns huggingface_hub's home folder, which by default holds the cache and the token.
Location home_folder();

/// Returns a repository's folder in the cache, which may not exist. `kind` is "models", "datasets"
/// or "spaces", and `name` is "org/name".
Location cached_repository(const std::string& kind, const std::string& name);

/// Returns the snapshot folder for `revision`, or nullopt if the repository's `folder` lacks it.
/// `revision` is a commit, or a name such as "main" or "refs/pr/1".
std::optional<Location> cached_snapshot(const Location& folder, const std::string& revision);

/// Returns the branches whose snapshots are cached. Returns none unless `folder` is a repository's
/// folder in a cache.
std::vector<Revision> cached_revisions(const Location& folder);

/// For a repository's folder in a cache, returns the snapshot of "main", or else the only snapshot,
/// or else throws. Returns any other location unchanged.
Location default_snapshot(const Location& location);

}  // namespace ckavg::hub
