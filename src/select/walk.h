// One bounded walk from the folder that a user calls the run to the entries that may be its
// checkpoints. Those may lie in a subfolder of any name, and each may be wrapped in numbered
// folders:
//
//   run/outputs/saves/epoch_3.pt
//   run/checkpoints/020000/policy/model.pt
//   run/version_0/checkpoints/epoch=3.ckpt and run/version_1/checkpoints/epoch=7.ckpt
#pragma once

#include <filesystem>
#include <vector>

#include "select/checkpoint_cache.h"

namespace ckavg {

struct Walked {
  std::filesystem::path folder;  ///< The one that the members' texts start from.
  std::vector<Member> members;   ///< With their names read. Many are no checkpoints.

  /// Numbered folders that lack the checkpoint which their siblings hold. Each has a `problem`.
  std::vector<Member> hollow;
};

/// The entries of `folder` itself.
Walked list_entries(const std::filesystem::path& folder);

/// Throws if several subfolders hold checkpoints, and nothing says which is meant.
Walked walk_run(const std::filesystem::path& folder, CheckpointCache& cache);

}  // namespace ckavg
