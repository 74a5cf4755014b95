// A folder as save_pretrained writes it: weights in one file or in shards, perhaps an index that
// maps names to shards, and side files such as the config and the tokenizer. A pipeline has one
// such subfolder for each component.
#pragma once

#include <span>

#include "formats/driver.h"

namespace ckavg::huggingface {

extern const Driver kDriver;

/// A folder of the weights alone: model.safetensors or, past `max_shard_size`, shards and an index.
Layout lay_out_weights(std::span<const NamedValue> weights, uint64_t max_shard_size,
                       const std::string& provenance);

}  // namespace ckavg::huggingface
