// The ways in which one model's tensors come to have different names, or different sizes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// The name as today's libraries spell it, and without what wrappers such as DDP add.
std::string modern_name(std::string_view name);

/// The name without what wrappers such as DDP and torch.compile add.
std::string unwrapped_name(std::string_view name);

/// Keras numbers layers across a whole process, so a model that is built a second time has
/// "dense_2" and "dense_3" where the first had "dense" and "dense_1". If the format is one that
/// Keras loads by the order of the layers, this numbers each kind of layer from 0.
std::vector<std::string> renumbered_layers(std::vector<std::string> names, std::string_view format);

/// The axis that has one entry for each token, if it is an embedding or a language model's head.
std::optional<size_t> vocabulary_axis(std::string_view name);

/// Whether it is in a head that published models have from pre-training, and fine-tuning discards.
bool is_pretraining_head(std::string_view name);

/// Whether some saves of a model have it and others do not, though they compute the same.
bool is_optional_tensor(std::string_view name);

}  // namespace ckavg
