#include "merge/token_places.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/pattern.h"
#include "base/text.h"
#include "engine/measuring.h"
#include "frameworks/token_tables.h"

namespace ckavg::merging {
namespace {

bool is_in_a_layer(const std::string& name) {
  static const Pattern numbered(R"((^|\.)\d+\.)");
  return numbered.occurs_in(name);
}

// Returns the places of the tensors that have `rank` dimensions, and that pass `is_wanted`.
template <typename Test>
std::vector<size_t> places_where(const std::vector<Place>& places, size_t rank, Test is_wanted) {
  std::vector<size_t> found;
  for (size_t i = 0; i < places.size(); ++i) {
    const Place& place = places[i];
    if (place.value && place.value->shape.size() == rank && is_wanted(place)) found.push_back(i);
  }
  return found;
}

std::optional<size_t> if_single(const std::vector<size_t>& found) {
  return found.size() == 1 ? std::optional(found.front()) : std::nullopt;
}

// A model may have several embeddings, as Gemma 3n has for audio, images and text. An embedding
// with an unknown name is recognised by the size of the vocabulary.
std::optional<size_t> find_embedding(const std::vector<Place>& places, const Json& config) {
  const Json& tokens = language_setting(config, "vocab_size");
  const auto has_all_tokens = [&](const Place& place) {
    return tokens == place.value->shape.front();
  };
  const std::vector<size_t> named =
      places_where(places, 2, [](const Place& place) { return is_token_embedding(place.name); });
  if (named.empty()) return if_single(places_where(places, 2, has_all_tokens));
  return *std::ranges::min_element(named, {}, [&](size_t i) {
    return std::array{!has_all_tokens(places[i]), is_in_input_tower(places[i].name),
                      is_in_a_layer(places[i].name), places[i].name.ends_with(".embedding.weight")};
  });
}

// A head with an unknown name is recognised by having the embedding's shape. If the model may tie
// its head, then the values must be equal too, since a table of positions can have that shape by
// chance.
std::optional<size_t> find_head(const std::vector<Place>& places, const Place& embedding,
                                const Json& config) {
  const std::vector<size_t> named =
      places_where(places, 2, [](const Place& place) { return is_token_head(place.name); });
  const auto is_alike = [&](const Place& place) {
    return place.value->shape == embedding.value->shape;
  };
  if (!named.empty())
    return *std::ranges::max_element(named, {}, [&](size_t i) { return is_alike(places[i]); });
  return if_single(places_where(places, 2, [&](const Place& place) {
    return &place != &embedding && is_alike(place) && !is_in_a_layer(place.name) &&
           !is_token_embedding(place.name) && !contains(place.name, "embed") &&
           (!may_tie_head(config) || same_elements(place.value, embedding.value));
  }));
}

std::string module_of(const Place& place) {
  return place.name.substr(0, place.name.rfind('.') + 1);
}

std::optional<size_t> find_lone_bias(const std::vector<Place>& places, const Place& embedding) {
  std::vector<size_t> found = places_where(places, 1, [&](const Place& place) {
    return place.value->shape.front() == embedding.value->shape.front() &&
           place.name.ends_with(".bias") && !is_in_a_layer(place.name) &&
           std::ranges::count(places, module_of(place) + "weight", &Place::name) == 0;
  });
  if (found.empty()) return std::nullopt;
  // Some files have both of BERT's names for the bias. The shorter name is the module's own.
  return *std::ranges::min_element(found, {}, [&](size_t i) { return places[i].name.size(); });
}

// The lone bias is either the head's own, or belongs to a module that holds further layers. Such a
// module calls its last layer "decoder".
std::string head_beside(const Place& bias, const std::vector<Place>& places) {
  const std::string module = module_of(bias);
  const bool has_layers = std::ranges::any_of(places, [&](const Place& place) {
    return &place != &bias && place.name.starts_with(module);
  });
  return module + (has_layers ? "decoder.weight" : "weight");
}

}  // namespace

TokenPlaces find_token_places(const std::vector<Place>& places, const Json& config) {
  TokenPlaces found{.embedding = find_embedding(places, config)};
  if (!found.embedding) return found;
  const Place& embedding = places[*found.embedding];
  found.head = find_head(places, embedding, config);
  found.lone_bias = find_lone_bias(places, embedding);
  found.head_name = unusual_head_name(config).value_or(
      found.lone_bias ? head_beside(places[*found.lone_bias], places)
                      : owner_of_head(embedding.name) + "lm_head.weight");
  if (found.lone_bias && names_head_bias_twice(config)) {
    const std::string module = module_of(places[*found.lone_bias]);
    if (found.head_name == module + "decoder.weight")
      found.inner_bias_name = module + "decoder.bias";
  }
  return found;
}

}  // namespace ckavg::merging
