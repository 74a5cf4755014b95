// Recognises the ways in which the tensors of one model can differ between saves, in name or in
// size.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// Returns the name as current libraries spell it, and without the parts that wrappers such as DDP
/// add.
std::string modern_name(std::string_view name);

/// Returns the name without the parts that wrappers such as DDP and torch.compile add.
std::string unwrapped_name(std::string_view name);

/// Renumbers each kind of layer from 0, if `format` is one that Keras loads by the order of the
/// layers. Keras numbers layers across a whole process, so a model that is built a second time has
/// "dense_2" and "dense_3" where the first had "dense" and "dense_1".
std::vector<std::string> renumbered_layers(std::vector<std::string> names, std::string_view format);

/// Returns the axis that has one entry for each token, if the tensor is an embedding or a language
/// model's head.
std::optional<size_t> vocabulary_axis(std::string_view name);

/// Whether the tensor is in a pre-training head, which published models have and fine-tuning
/// discards.
bool is_pretraining_head(std::string_view name);

/// Whether the tensor is in some saves of a model and not in others, although they compute the
/// same.
bool is_optional_tensor(std::string_view name);

}  // namespace ckavg
