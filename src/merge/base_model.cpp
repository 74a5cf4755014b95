#include "merge/base_model.h"

#include <algorithm>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "engine/measuring.h"
#include "frameworks/meaning.h"
#include "frameworks/quantisation.h"
#include "frameworks/renamings.h"
#include "frameworks/spellings.h"
#include "frameworks/tensor_names.h"
#include "frameworks/token_tables.h"
#include "frameworks/weights.h"
#include "store/files.h"

namespace ckavg::merging {
namespace {

std::string first_part(const std::string& name) { return name.substr(0, name.find('.')); }

// Returns whether `prefix` names the pipeline component that kohya calls `part`. An empty prefix
// matches any component.
bool is_part_of_pipeline(const std::string& prefix, const std::string& part) {
  static const Pattern unet(R"((.*\.)?(unet|transformer|diffusion_model)\.)");
  static const Pattern first(
      R"((text_encoder|cond_stage_model\.transformer|.*embedders\.0\.transformer)\.)");
  static const Pattern second(R"((text_encoder_2|.*embedders\.1\.transformer)\.)");
  const Pattern& pattern = part == "unet" ? unet : (part == "te2" ? second : first);
  return prefix.empty() || pattern.match(prefix);
}

}  // namespace

Weights weights_to_merge(const Checkpoint& checkpoint, const std::vector<std::string>& keys) {
  Weights weights = in_file(checkpoint.path.native(), [&] {
    return keys.empty() ? find_loaded_weights(checkpoint) : find_weights(checkpoint, keys);
  });
  std::erase_if(weights.items, [&](const Weights::Item& item) {
    const Entry& entry = checkpoint.entries[item.entry];
    return entry.role == Role::optimizer || entry.role == Role::attribute;
  });
  if (!checkpoint.has_whole_tensors)
    named_values(checkpoint, weights);  // Called only to throw its error.
  return weights;
}

BaseModel::BaseModel(const Checkpoint& base, Weights own)
    : checkpoint(base), weights(std::move(own)) {
  config_file =
      (checkpoint.config_folder.empty() ? folder_of(checkpoint) : checkpoint.config_folder) /
      "config.json";
  if (is_file(config_file)) config = read_json_object(config_file);
  // A folder may hold an adapter beside its model. The base is the model alone.
  std::erase_if(weights.items, [&](const Weights::Item& item) {
    return checkpoint.knows_its_model() && config.is_object() &&
           item.name.starts_with("base_model.model.");
  });
  if (weights.items.empty() ||
      std::ranges::any_of(weights.items, is_lora_factor, &Weights::Item::name)) {
    fail(ErrorKind::mismatch,
         "{} holds an adapter, and --base takes a whole model. List the adapter as an input",
         quote(checkpoint.path.native()));
  }
  if (!at_path(config, "quantization_config").is_null() ||
      !at_path(config, "quantization").is_null() || !find_quantised(checkpoint, weights).empty()) {
    fail(ErrorKind::unsupported,
         "the base {} is quantised, and a change cannot be added to its codes\n  Name the 16-bit "
         "model that it was made from. An adapter from QLoRA fits that model too",
         quote(checkpoint.path.native()));
  }
  for (const auto& [name, index] : weights.items) {
    const Tensor* tensor = checkpoint.entries[index].tensor();
    by_name_.emplace(modern_name(name), places.size());
    places.push_back({name, index, tensor != nullptr ? copy_of(name, *tensor) : nullptr});
  }
  tokens = find_token_places(places, config);
  join_copies_of_shared_table();
  find_tie();
  find_bias_tie();
}

// Some files have a copy of an encoder-decoder's shared table for each module that uses the table.
// A loader ties the copies again, so they count as one tensor.
void BaseModel::join_copies_of_shared_table() {
  const auto shared = std::ranges::find_if(places, [&](const Place& place) {
    return place.value && is_stored_for_several_modules(place.name, config);
  });
  if (shared == places.end()) return;
  for (Place& place : places) {
    if (place.value && is_token_embedding(place.name) && same_elements(place.value, shared->value))
      place.value = shared->value;
  }
}

void BaseModel::find_tie() {
  if (!tokens.embedding) return;
  const Place embedding = places[*tokens.embedding];
  const bool may_tie = may_tie_head(config);
  if (!tokens.head) {
    if (!may_tie) return;
    tie = {*tokens.embedding, places.size()};
    places.push_back({.value = embedding.value});
    return;
  }
  Place& head = places[*tokens.head];
  if (head.value == embedding.value ||
      (may_tie && same_contents(*entry_at(*tokens.head), *entry_at(*tokens.embedding)))) {
    tie = {*tokens.embedding, *tokens.head};
    head.value = embedding.value;
  }
}

void BaseModel::find_bias_tie() {
  if (!tokens.lone_bias || tokens.inner_bias_name.empty()) return;
  const Place outer = places[*tokens.lone_bias];
  const std::string& name = tokens.inner_bias_name;
  const auto stored = std::ranges::find(places, name, &Place::name);
  const auto inner = static_cast<size_t>(stored - places.begin());
  if (stored == places.end() && tie) {
    by_name_.emplace(modern_name(name), inner);
    places.push_back({.name = name, .value = outer.value});
  } else if (stored != places.end() &&
             same_contents(*entry_at(inner), *entry_at(*tokens.lone_bias))) {
    stored->value = outer.value;
  } else {
    return;
  }
  bias_tie = {*tokens.lone_bias, inner};
}

ValuePtr BaseModel::copy_of(const std::string& name, const Tensor& tensor) {
  ValuePtr& copy = copies_[tensor.identity()];
  if (!copy) copy = Value::copy_of(name, tensor);
  return copy;
}

const Entry* BaseModel::entry_at(size_t place) const {
  const std::optional<size_t>& entry = places[place].entry;
  return entry ? &checkpoint.entries[*entry] : nullptr;
}

ValuePtr BaseModel::value_in(const Variant& variant, size_t place) const {
  const auto own = variant.find(place);
  return own != variant.end() ? own->second : places[place].value;
}

std::optional<size_t> BaseModel::only_one(const Index& index, const std::string& key,
                                          const std::string& name) const {
  std::vector<std::string> names;
  const auto [first, end] = index.equal_range(key);
  for (auto found = first; found != end; ++found) {
    if (places[found->second].name == name) return found->second;
    names.push_back(places[found->second].name);
  }
  if (names.empty()) return std::nullopt;
  if (names.size() == 1) return first->second;
  std::ranges::sort(names);
  fail(ErrorKind::mismatch, "{} could be any of {} in the base {}. Say which with --rename",
       quote(name), quote_some(names), quote(checkpoint.path.native()));
}

void BaseModel::index_canonical_names() {
  if (!by_canonical_name_.empty()) return;
  for (size_t i = 0; i < places.size(); ++i) {
    if (!places[i].entry) continue;
    const std::string name = canonical_name(places[i].name);
    by_canonical_name_.emplace(name, i);
    ++first_parts_[first_part(name)];
  }
}

// A model with a head wraps the bare model under one word, such as "bert". That word may be missing
// on either side.
std::optional<size_t> BaseModel::find_respelled(const std::string& name) {
  index_canonical_names();
  const std::string key = canonical_name(name);
  if (const std::optional<size_t> place = only_one(by_canonical_name_, key, name)) return place;
  const std::string first = first_part(key);
  if (first_parts_.contains(first) || first == key) return std::nullopt;
  const auto [wrapper, count] =
      *std::ranges::max_element(first_parts_, {}, [](const auto& part) { return part.second; });
  if (2 * count >= weights.items.size() && !names_tower(wrapper)) {
    if (const auto place = only_one(by_canonical_name_, wrapper + '.' + key, name)) return place;
  }
  if (names_tower(first)) return std::nullopt;
  return only_one(by_canonical_name_, canonical_name(key.substr(first.size() + 1)), name);
}

std::optional<size_t> BaseModel::find(const std::string& name) {
  std::optional<size_t> place = only_one(by_name_, modern_name(name), name);
  if (!place) place = find_respelled(name);
  if (place) note_prefix(name, *place);
  if (place || !tie || tokens.head) return place;
  if (!is_token_head(name) && canonical_name(name) != canonical_name(tokens.head_name))
    return std::nullopt;
  if (places[tie->head].name.empty()) places[tie->head].name = name;
  return tie->head;
}

void BaseModel::note_prefix(const std::string& name, size_t place) {
  if (!places[place].entry || is_in_task_head(name) || is_token_head(name)) return;
  const std::string given = modern_name(name);
  const std::string own = modern_name(places[place].name);
  if (given.ends_with('.' + own)) {
    prefixes_.insert(given.substr(0, given.size() - own.size()));
  } else if (given != own &&
             canonical_name(given) == first_part(given) + '.' + canonical_name(own)) {
    prefixes_.insert(first_part(given) + '.');  // The names differ further on too, as ViT's do.
  } else {
    prefixes_.emplace();
  }
}

std::string BaseModel::missing_prefix() const {
  if (prefixes_.size() != 1) return "";
  // A base that has the wrapper in some names is no bare model. For example, Qwen2-VL's files have
  // "model.layers" beside "visual", and transformers itself renames "visual" to "model.visual".
  const std::string& prefix = *prefixes_.begin();
  const auto has_wrapper = [&](const Weights::Item& item) {
    return contains('.' + item.name, '.' + prefix);
  };
  return std::ranges::any_of(weights.items, has_wrapper) ? "" : prefix;
}

size_t BaseModel::add(const std::string& name) {
  if (const std::optional<size_t> known = find(name)) {
    places[*known].value = nullptr;
    return *known;
  }
  by_name_.emplace(modern_name(name), places.size());
  places.push_back({.name = name});
  return places.size() - 1;
}

std::optional<size_t> BaseModel::find_flattened(const std::string& module) {
  static const Pattern spelling(R"(lora_(unet|te|te1|te2)_(.*))");
  constexpr int kDeepestPart = 4;
  const std::optional<Pattern::Groups> groups = spelling.match(module);
  if (!groups) return std::nullopt;
  // Index each place under every split of its name into a pipeline component and a path with
  // underscores for dots.
  for (size_t i = 0, count = by_flat_name_.empty() ? places.size() : 0; i < count; ++i) {
    const std::string& name = places[i].name;
    for (size_t start = 0, depth = 0; depth <= kDeepestPart && (depth == 0 || start > 0); ++depth) {
      std::string flat = name.substr(start);
      std::ranges::replace(flat, '.', '_');
      for (const char* part : {"unet", "te1", "te2"}) {
        if (is_part_of_pipeline(name.substr(0, start), part))
          by_flat_name_.emplace(fmt::format("{} {}", part, flat), i);
      }
      start = name.find('.', start) + 1;
    }
  }
  const std::string part = groups->front() == "te" ? "te1 " : groups->front() + ' ';
  const std::string path = groups->back() + "_weight";
  const std::optional<size_t> place = only_one(by_flat_name_, part + path, module);
  // Since transformers 5, a text encoder's names need not start with "text_model".
  constexpr std::string_view kWrapper = "text_model_";
  if (place || !path.starts_with(kWrapper)) return place;
  return only_one(by_flat_name_, part + path.substr(kWrapper.size()), module);
}

}  // namespace ckavg::merging
