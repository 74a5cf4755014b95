// Builds output folders that from_pretrained can load. Such a folder has the weights under the
// names that the loader expects, and beside them the model's *description*: the config, the
// tokenizer, the chat templates and any custom code.
#pragma once

#include <filesystem>
#include <span>

#include "model/checkpoint.h"

namespace ckavg::huggingface {

/// Lays out copies of the description files in `folder`, including those of a pipeline's
/// components. If `cast` is set, each config.json states that dtype. Returns nothing if the folder
/// has no config.
std::vector<OutputFile> copy_description(const std::filesystem::path& folder,
                                         std::optional<DType> cast);

/// Whether the folder's config is an adapter's. PEFT loads an adapter only from one file.
bool describes_adapter(const std::filesystem::path& folder);

/// Lays out a folder with the weights as safetensors, and with the description from `folder` unless
/// that path is empty. A model larger than `max_shard_size` gets shards and an index. Weights whose
/// names start with the name of a pipeline's component go into that component's subfolder.
Layout lay_out_weights(std::span<const NamedValue> weights, const std::filesystem::path& folder,
                       uint64_t max_shard_size, const Changes& changes);

/// Removes every file from the layout except the weights and the description.
void keep_only_for_inference(Layout& layout);

/// Removes the base model's files that would be wrong for a merge into that model: the records of
/// its training, and any adapter, which from_pretrained would apply on top.
void remove_past_of_base(Layout& layout);

/// Whether the folder has a vocabulary.
bool has_tokenizer(const std::filesystem::path& folder);

/// Replaces the layout's tokenizer with the one in `folder`, if `folder` has one. Does the same for
/// the chat templates.
void replace_tokenizer(Layout& layout, const std::filesystem::path& folder);

}  // namespace ckavg::huggingface
