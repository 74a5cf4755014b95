// Keeps a model folder's JSON true of the output. It is edited as text, so that fields that we do
// not know stay exactly as they were.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "model/dtype.h"

namespace ckavg::huggingface {

/// Changes the dtype of the model and of its parts, such as "text_config". A "dtype" that belongs
/// to something else, such as a quantiser or an input, stays.
std::string with_dtype(std::string_view config, DType dtype);

/// Stops transformers from overwriting the head with the embedding when it loads them.
std::string with_untied_head(std::string_view config);

/// Changes each "vocab_size" of the model that is `before`.
std::string with_vocabulary_size(std::string_view config, uint64_t before, uint64_t after);

std::string with_total_size(std::string_view index, uint64_t bytes);

}  // namespace ckavg::huggingface
