// Finds the embedding of tokens and the head among a base's tensors. The files of a model that ties
// the two usually hold only the embedding, so the head's name must be inferred.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "merge/place.h"

namespace ckavg::merging {

/// Indexes into the base's places.
struct TokenPlaces {
  std::optional<size_t> embedding;
  std::optional<size_t> head;  ///< Empty if the files omit the head.

  /// A bias with an element for each token, whose own module has no weight in the files. Examples
  /// are BERT's "cls.predictions.bias" and DistilBERT's "vocab_projector.bias".
  std::optional<size_t> lone_bias;

  /// The name that the model's class gives to a head that the files omit.
  std::string head_name;

  /// The second name of `lone_bias`, such as "cls.predictions.decoder.bias", or an empty string.
  std::string inner_bias_name;
};

TokenPlaces find_token_places(const std::vector<Place>& places, const Json& config);

}  // namespace ckavg::merging
