// The names that models give to their embedding of tokens and to their head, and their other ties.
// The test of every architecture in transformers shows when a list of model types here is
// incomplete.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "codec/json.h"

namespace ckavg {

/// Whether the tensor is the matrix that turns tokens into vectors.
bool is_token_embedding(std::string_view name);

/// Whether the tensor is the matrix that gives each token its score.
bool is_token_head(std::string_view name);

/// Whether the tensor is in a network that only feeds the language model, such as a vision tower or
/// an encoder. Such a network may have an embedding of its own.
bool is_in_input_tower(std::string_view name);

/// Returns a setting of the language model, or null. A model of several parts has that setting in a
/// part of its config such as "text_config", and a model of text alone has it at the top level.
const Json& language_setting(const Json& config, std::string_view key);

/// Whether a loader may tie the head to the embedding. A config omits the setting if the setting
/// has its default, and many models tie by default.
bool may_tie_head(const Json& config);

/// Returns the path of the sub-model that owns both `embedding` and the head, with a final dot. The
/// result is "text_model." for "text_model.model.embed_tokens.weight", and is empty for most
/// models.
std::string owner_of_head(std::string_view embedding);

/// Returns the head's name if that is not "lm_head.weight" in this type of model, and if no bias
/// shows the name either.
std::optional<std::string> unusual_head_name(const Json& config);

/// Whether the head's bias also has a second name. BERT and its kin tie "X.bias" to
/// "X.decoder.bias".
bool names_head_bias_twice(const Json& config);

/// Whether "tie_word_embeddings" governs more than the head, so that turning the setting off would
/// break the model. T5 would scale the head's input differently, and Zamba would lose its shared
/// layers.
bool ties_more_than_head(const Json& config);

/// Whether some releases of PEFT put trained tokens into other tables of this type of model than
/// the tables that the model ties.
bool confuses_trained_tokens(const Json& config);

/// Whether the model's files store this tensor once for several modules, whatever the config says.
/// An example is "shared.weight", which both the encoder and the decoder of T5 use.
bool is_stored_for_several_modules(std::string_view name, const Json& config);

}  // namespace ckavg
