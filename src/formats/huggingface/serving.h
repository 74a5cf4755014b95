// Folders that are ready for from_pretrained: the weights under the names that a loader looks for,
// and beside them the *description*, which is the config, the tokenizer, the chat templates and any
// code of the model's own.
#pragma once

#include <filesystem>
#include <span>

#include "model/checkpoint.h"

namespace ckavg::huggingface {

/// The description in `folder`, with that of each component of a pipeline. Empty if the folder has
/// no config.
std::vector<OutputFile> copy_description(const std::filesystem::path& folder,
                                         std::optional<DType> cast);

/// Whether the folder's config is an adapter's. PEFT loads an adapter only from one file.
bool describes_adapter(const std::filesystem::path& folder);

/// A folder of the weights as safetensors, with the description from `folder`, which may be empty.
/// A model past `max_shard_size` gets shards and an index. The weights of a pipeline's component,
/// whose names start with the component's, go into that component's subfolder.
Layout lay_out_weights(std::span<const NamedValue> weights, const std::filesystem::path& folder,
                       uint64_t max_shard_size, const Changes& changes);

/// Takes out of a folder all but the weights and the description.
void keep_only_for_inference(Layout& layout);

/// Takes out of a base model's folder what is not true of a merge into it: the record of its
/// training, and any adapter, which from_pretrained would apply on top.
void remove_past_of_base(Layout& layout);

/// Whether the folder has a vocabulary.
bool has_tokenizer(const std::filesystem::path& folder);

/// Gives the layout the tokenizer and the chat templates of `folder`, as far as that has them.
void replace_tokenizer(Layout& layout, const std::filesystem::path& folder);

}  // namespace ckavg::huggingface
