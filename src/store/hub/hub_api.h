// The Hugging Face Hub's requests.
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

  /// Empty if it stops short of a repository.
  static std::optional<Address> of(const Location& location);

  /// That of the repository at the revision.
  [[nodiscard]] Location root() const;
};

/// A commit's files, by their paths. Each one's hash is also the name of its blob in the cache.
using Tree = std::map<std::string, Version>;

/// The commit that the address's revision is at now.
std::string find_commit(const Address& address);

Tree list_tree(const Address& address, const std::string& commit);

/// The commit of each branch, by its name.
std::map<std::string, std::string> list_branches(const Address& address);

SourcePtr open_file(const Address& address, const std::string& commit, const Version& listed,
                    const std::string& label);

}  // namespace ckavg::hub
