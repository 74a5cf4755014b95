// Edits a model folder's JSON files to match the output. The JSON is edited as text, so that
// unknown fields stay exactly as they were.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "model/dtype.h"

namespace ckavg::huggingface {

/// Changes the dtype of the model and of its parts, such as "text_config". A "dtype" that belongs
/// to something else, such as a quantiser or an input, stays.
std::string with_dtype(std::string_view config, DType dtype);

/// Sets "tie_word_embeddings" to false, in the model and in its language model, so that
/// transformers does not overwrite the output head with the embedding on loading.
std::string with_untied_head(std::string_view config);

/// Changes the vocabulary size of the model and of its parts from `before` to `after`.
std::string with_vocabulary_size(std::string_view config, uint64_t before, uint64_t after);

std::string with_total_size(std::string_view index, uint64_t bytes);

}  // namespace ckavg::huggingface
