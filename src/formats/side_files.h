// Sorts the other files of a checkpoint's folder, by name, into those to copy and weights that
// would be stale beside the average.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/diagnostics.h"

namespace ckavg {

struct SideFiles {
  std::vector<std::string> copied;
  std::vector<std::string> stale;

  [[nodiscard]] Diagnostics diagnostics() const;
};

/// Everything in the folder other than `used`, which are the weights and their indexes.
SideFiles find_side_files(const std::filesystem::path& folder,
                          const std::vector<std::string>& used);

/// Whether a file of this name holds a model's weights in any framework's format, or indexes them.
bool is_weight_file(std::string_view name);

bool is_optimizer_file(std::string_view name);

/// A trainer's output folder holds the final model, and beside it the run's checkpoints.
bool is_separate_checkpoint(const std::filesystem::path& folder);

}  // namespace ckavg
