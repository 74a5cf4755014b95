// Requests to the Hugging Face Hub's API.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "store/store.h"

namespace ckavg::hub {

/// hf://[models/|datasets/|spaces/]ORG/NAME[@REVISION][/PATH]
struct Address {
  std::string kind = "models";
  std::string repository;
  std::string revision;  ///< Empty if none is named.
  std::string path;

  /// Parses an hf:// location. Returns nullopt if the location is too short to name a repository.
  static std::optional<Address> of(const Location& location);

  /// Returns the location of the repository at this revision, without `path`.
  [[nodiscard]] Location root() const;
};

/// A commit's files, keyed by path. A file's hash is also the name of its blob in the local cache.
using Tree = std::map<std::string, Version>;

/// Returns the commit that the address's revision currently points to.
std::string find_commit(const Address& address);

Tree list_tree(const Address& address, const std::string& commit);

/// Returns the commit of each branch, keyed by the branch's name.
std::map<std::string, std::string> list_branches(const Address& address);

SourcePtr open_file(const Address& address, const std::string& commit, const Version& listed,
                    const std::string& label);

}  // namespace ckavg::hub
