// Side files: the files in a checkpoint's folder other than the model's weights, such as the
// config, the tokenizer and the optimizer's state.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/diagnostics.h"
#include "model/checkpoint.h"

namespace ckavg {

/// A folder's other files, as paths relative to the folder. A file's name decides which list it is
/// in.
struct SideFiles {
  std::vector<std::string> copied;
  std::vector<std::string> stale;  ///< Weights that a loader might take in place of the average.
  std::vector<std::string> checkpoints;  ///< Subfolders that are separate checkpoints.
  std::vector<std::string> dangling;     ///< Links that lead nowhere.

  /// Returns diagnostics that name everything that is not copied to the output.
  [[nodiscard]] Diagnostics diagnostics() const;
};

/// Classifies everything in the folder other than `used`. `used` lists the weight files and their
/// indexes, and may also list whole subfolders.
SideFiles find_side_files(const std::filesystem::path& folder,
                          const std::vector<std::string>& used);

/// Opens a side file if it holds floating-point tensors that are neither optimizer state nor a
/// trainer's bookkeeping. Otherwise returns null. Adds a warning if the file fails to open.
CheckpointPtr open_side_weights(const std::filesystem::path& folder, const std::string& name,
                                Diagnostics& diagnostics);

/// Returns a description of an output file that is a copy of `name`, and writes nothing. A JSON
/// file loses its byte-order mark, which Python's json module would reject.
OutputFile copy_side_file(const std::filesystem::path& folder, const std::string& name);

/// Returns whether `name` is that of a file of model weights, in any framework's format, or of a
/// file that lists such files, as model.safetensors.index.json does.
bool is_weight_file(std::string_view name);

/// Returns a file's position in the publishing order, lowest first, for stores that cannot publish
/// a folder atomically. The provenance record comes first, so that the remains of a killed process
/// can be recognised as ckavg's. The files that a loader opens first come last.
int publishing_turn(const std::string& path);

/// Returns whether a file holds optimizer state, judging by its name or its path within the folder.
bool is_optimizer_file(std::string_view name);

/// Returns whether a subfolder is a checkpoint in its own right, and not a part of its parent. A
/// trainer's output folder often holds the final model beside the run's checkpoints.
bool is_separate_checkpoint(const std::filesystem::path& folder);

}  // namespace ckavg
