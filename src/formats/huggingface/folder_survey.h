// Sorts the files of a model folder by name into weights to average, files to copy, and weights
// that would be stale beside the average.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::huggingface {

/// One model's weights. Names are relative to the surveyed folder.
struct WeightSet {
  std::string component;            ///< Its subfolder, as in a diffusers pipeline, or empty.
  std::string index;                ///< Empty if it has none.
  std::vector<std::string> shards;  ///< Empty if it has an index, which names them.
};

/// Empty if the folder is not a model's.
std::vector<WeightSet> find_weights(const std::filesystem::path& folder);

struct SideFiles {
  std::vector<std::string> copied;
  std::vector<std::string> stale;
};

/// Everything in the folder other than `used`, which are the weights and their indexes.
SideFiles find_side_files(const std::filesystem::path& folder,
                          const std::vector<std::string>& used);

/// Whether a file of this name holds a model's weights in any framework's format, or indexes them.
bool is_weight_file(std::string_view name);

bool is_optimizer_file(std::string_view name);

}  // namespace ckavg::huggingface
