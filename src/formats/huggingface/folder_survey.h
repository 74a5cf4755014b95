// Finds a model folder's weight files by their names.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ckavg::huggingface {

/// One model's weights. Names are relative to the surveyed folder.
struct WeightSet {
  std::string component;            ///< The subfolder, as in a diffusers pipeline, or empty.
  std::string index;                ///< The index file, or empty if there is none.
  std::vector<std::string> shards;  ///< Empty if there is an index, which names the shards.
};

/// Returns the weights of each model in the folder. The result is empty if the folder is not a
/// model folder.
std::vector<WeightSet> find_weights(const std::filesystem::path& folder);

/// Returns whether a file repeats the model in a format that the loaders ignore, as
/// pytorch_model.bin does beside model.safetensors. Averaging the second copy too would double the
/// work.
bool is_second_copy(const std::filesystem::path& file);

}  // namespace ckavg::huggingface
