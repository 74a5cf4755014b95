// How a model's tensor names in memory differ from those in its files. The transformers library
// renames many tensors as it loads them. A LoRA adapter's file uses the names that the model had in
// memory, so merging the adapter into the model's files needs these renamings.
#pragma once

#include <string>
#include <string_view>

namespace ckavg {

/// Returns the same spelling for all the known spellings of a name. For example,
/// "language_model.model.layers.0.block_sparse_moe.gate.weight" and
/// "model.language_model.layers.0.mlp.gate.weight" both become "layers.0.mlp.gate.weight".
std::string canonical_name(std::string_view name);

/// Whether `part`, the first component of a tensor's name, names one of several networks within a
/// model, such as its vision encoder or its language model. Such a component must be kept when
/// names are matched, unlike a wrapper around the whole model such as "bert".
bool names_tower(std::string_view part);

/// Whether the tensor is in a head for a task, such as a classifier, which a base model may lack.
bool is_in_task_head(std::string_view name);

/// Whether the tensor is in the last layer of a task head, which has a row for each label.
bool is_for_labels(std::string_view name);

/// Whether GPT-2 and related models would store this module's weight as [in, out]. Other models use
/// the same names for ordinary linear layers.
bool is_named_as_conv1d(std::string_view module);
bool has_conv1d_layers(std::string_view model_type);

}  // namespace ckavg
