// A folder as save_pretrained writes it: weights in one file or in shards, perhaps an index that
// maps names to shards, and side files such as the config and the tokenizer. A pipeline has one
// such subfolder for each component.
#pragma once

#include <filesystem>
#include <span>

#include "model/checkpoint.h"

namespace ckavg::huggingface {

using OpenShard = CheckpointPtr (*)(const SourcePtr&, Scope);

bool recognises(const std::filesystem::path& folder);

CheckpointPtr open(const std::filesystem::path& folder, OpenShard open_shard);

/// The state is trainer_state.json, if there is one.
Metadata read_metadata(const std::filesystem::path& folder);

/// A folder of the weights alone: model.safetensors or, past `max_shard_size`, shards and an index.
Layout lay_out_weights(std::span<const NamedValue> weights, uint64_t max_shard_size,
                       const std::string& provenance);

}  // namespace ckavg::huggingface
