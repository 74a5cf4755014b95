// A folder as save_pretrained writes it: weights in one file or in shards, perhaps an index that
// maps names to shards, and side files such as the config and the tokenizer. A pipeline has one
// such subfolder for each component.
#pragma once

#include <span>

#include "formats/driver.h"

namespace ckavg::huggingface {

inline constexpr Format kFormat = {.name = "model-folder"};

extern const Driver kDriver;

/// Opens the folder as if it lacked the files and subfolders that another format has `claimed`.
CheckpointPtr open_without(const std::filesystem::path& folder,
                           const std::vector<std::string>& claimed);

/// The config, the tokenizer and whatever else from_pretrained needs beside the weights.
std::vector<OutputFile> copy_description(const std::filesystem::path& folder,
                                         std::optional<DType> cast);

/// A folder of the weights alone: model.safetensors or, past `max_shard_size`, shards and an index.
Layout lay_out_weights(std::span<const NamedValue> weights, uint64_t max_shard_size,
                       const std::string& provenance);

}  // namespace ckavg::huggingface
