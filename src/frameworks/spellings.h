// The ways in which one model's tensors come to have different names, or different sizes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ckavg {

/// The name as today's libraries spell it, and without what wrappers such as DDP add.
std::string modern_name(std::string_view name);

/// The axis that has one entry for each token, if it is an embedding or a language model's head.
std::optional<size_t> vocabulary_axis(std::string_view name);

/// Whether it is in a head that published models have from pre-training, and fine-tuning discards.
bool is_pretraining_head(std::string_view name);

/// Whether some saves of a model have it and others do not, though they compute the same.
bool is_optional_tensor(std::string_view name);

}  // namespace ckavg
