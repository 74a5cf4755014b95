// The files of a checkpoint's folder other than its model's weights.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/diagnostics.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Names within the folder, sorted by what their names say of them.
struct SideFiles {
  std::vector<std::string> copied;
  std::vector<std::string> stale;  ///< Weights that a loader might take in place of the average.
  std::vector<std::string> checkpoints;  ///< Subfolders that are checkpoints of their own.
  std::vector<std::string> dangling;     ///< Links that lead nowhere.

  /// Names all that is not copied.
  [[nodiscard]] Diagnostics diagnostics() const;
};

/// Everything in the folder other than `used`, which are the weights and their indexes, or whole
/// subfolders.
SideFiles find_side_files(const std::filesystem::path& folder,
                          const std::vector<std::string>& used);

/// The side file, if it holds floating arrays that are neither an optimizer's nor a trainer's
/// bookkeeping. Otherwise null, with a warning if it does not open.
CheckpointPtr open_side_weights(const std::filesystem::path& folder, const std::string& name,
                                Diagnostics& diagnostics);

/// A copy. JSON loses its byte-order mark, which Python's json module would reject.
OutputFile copy_side_file(const std::filesystem::path& folder, const std::string& name);

/// Whether a file of this name holds a model's weights in any framework's format, or indexes them.
bool is_weight_file(std::string_view name);

/// Where a folder cannot appear in one step, its files appear by this number, lowest first. The
/// record comes first, so that what a kill leaves is known to be ckavg's, and last comes whatever a
/// loader starts from.
int publishing_turn(const std::string& path);

/// By its name or its path within the folder.
bool is_optimizer_file(std::string_view name);

/// A trainer's output folder holds the final model, and beside it the run's checkpoints.
bool is_separate_checkpoint(const std::filesystem::path& folder);

}  // namespace ckavg
