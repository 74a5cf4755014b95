// Searches the folder that the user calls the run for entries that may be checkpoints, to a bounded
// depth. Checkpoints may be in a subfolder of any name, and each may be wrapped in numbered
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

struct WalkResult {
  std::filesystem::path folder;  ///< The folder to which each `Member::text` is relative.
  std::vector<Member> members;   ///< With their names parsed. Many are not checkpoints.

  /// Numbered folders that lack the checkpoint which their siblings hold. Each has a `problem`.
  std::vector<Member> incomplete_folders;
};

/// Returns the entries of `folder` itself, without searching subfolders.
WalkResult list_entries(const std::filesystem::path& folder);

/// Returns the entries of `folder`, or of the subfolder that holds the checkpoints. Throws if
/// several subfolders hold checkpoints, and the choice among them is ambiguous.
WalkResult walk_run(const std::filesystem::path& folder, CheckpointCache& cache);

}  // namespace ckavg
