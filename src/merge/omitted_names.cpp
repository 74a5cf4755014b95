#include "merge/omitted_names.h"

#include <algorithm>

#include "frameworks/meaning.h"
#include "frameworks/token_tables.h"
#include "merge/merged_config.h"
#include "merge/token_places.h"
#include "merge/untying.h"

namespace ckavg {

std::vector<NamedValue> with_omitted_names(std::vector<NamedValue> tensors,
                                           const Checkpoint& source) {
  const Json config = read_json_if_sound(folder_of(source) / "config.json");
  std::vector<merging::Place> places;
  for (const auto& [name, value] : tensors) places.push_back({.name = name, .value = value});
  const merging::TokenPlaces tokens = merging::find_token_places(places, config);
  if (!tokens.embedding || merging::class_of(config).empty()) return tensors;

  const auto add = [&](const std::string& name, size_t place) {
    if (!name.empty() && std::ranges::count(tensors, name, &NamedValue::name) == 0)
      tensors.push_back({name, places[place].value});
  };
  const std::string& embedding = places[*tokens.embedding].name;
  const bool is_shared = is_stored_for_several_modules(embedding, config);
  if (is_shared) {
    const std::string model = embedding.substr(0, embedding.rfind("shared."));
    for (const char* user : {"encoder", "decoder"})
      add(model + user + ".embed_tokens.weight", *tokens.embedding);
  }
  // The published GPT-2 names a class with a head, but its files hold the bare model, "wte.weight".
  const bool is_bare = std::ranges::count(embedding, '.') == 1;
  const bool is_head_known = is_shared || !(is_bare || ties_more_than_head(config));
  if (!tokens.head && is_head_known && may_tie_head(config) &&
      merging::has_token_head(config, {})) {
    add(tokens.head_name, *tokens.embedding);
    if (tokens.lone_bias) add(tokens.inner_bias_name, *tokens.lone_bias);
  }
  return tensors;
}

}  // namespace ckavg
