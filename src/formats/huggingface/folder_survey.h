// Tells by name which files of a model folder are its weights.
#pragma once

#include <filesystem>
#include <string>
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

/// Whether a file repeats the model in a format that the loaders pass over, as pytorch_model.bin
/// does beside model.safetensors. Averaging it too would double the work.
bool is_second_copy(const std::filesystem::path& file);

}  // namespace ckavg::huggingface
