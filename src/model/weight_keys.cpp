#include "model/weight_keys.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

// Where frameworks put the model, most telling first.
constexpr auto kModelKeys = std::to_array<std::string_view>(
    {"model", "state_dict", "model_state_dict", "module", "model_state", "models", "net", "network",
     "model_weights", "weights", "params", "generator"});

// A bare state dict whose names start with "model." has no mapping of that name.
bool holds_mapping(std::span<const Entry> entries, std::string_view key) {
  return std::ranges::any_of(entries, [&](const Entry& entry) {
    const auto is_container = [&](const Segment& segment) {
      return segment.end >= key.size() && segment.kind != Segment::Kind::list;
    };
    return entry.role == Role::weight && entry.is_under(key) &&
           std::ranges::any_of(entry.path, is_container);
  });
}

template <typename Key>
std::vector<std::string> distinct_keys(std::span<const Entry> entries, const Key& key_if_wanted) {
  std::vector<std::string> keys;
  std::unordered_set<std::string> seen;
  for (size_t i = 0; i < entries.size(); ++i) {
    std::optional<std::string> key = key_if_wanted(i);
    if (key && seen.insert(*key).second) keys.push_back(std::move(*key));
  }
  return keys;
}

std::vector<std::string> keys_where(std::span<const Entry> entries, bool (*wanted)(const Entry&)) {
  return distinct_keys(entries, [&](size_t i) {
    return wanted(entries[i]) ? std::optional(entries[i].key()) : std::nullopt;
  });
}

}  // namespace

bool looks_like_weight(const Entry& entry) {
  if (entry.role != Role::weight) return false;
  const Tensor* tensor = entry.tensor();
  return tensor == nullptr ||
         (family_of(component_of(tensor->dtype())) == Family::real && volume(tensor->shape()) > 1);
}

std::vector<std::string> model_keys(std::span<const Entry> entries) {
  // A pickled module is one model, even if one of its children is called "model".
  if (!entries.empty() && !entries.front().path.empty() &&
      entries.front().path.front().kind == Segment::Kind::module) {
    return {""};
  }
  for (const std::string_view key : kModelKeys) {
    if (!holds_mapping(entries, key)) continue;
    // OpenNMT-py keeps the output layer apart from the rest.
    if (key == "model" && holds_mapping(entries, "generator")) return {"model", "generator"};
    return {std::string(key)};
  }
  std::vector<std::string> keys = keys_where(entries, looks_like_weight);
  if (keys.empty()) {
    keys = keys_where(entries, [](const Entry& entry) { return entry.role == Role::weight; });
  }
  if (keys.empty()) {
    fail(ErrorKind::selection, "it holds no weights, so there is nothing to average");
  }
  if (keys.size() == 1) return keys;

  const auto is_nested_model = [](const std::string& key) {
    return std::ranges::count(kModelKeys, split(key, '.').back()) > 0;
  };
  if (std::ranges::count_if(keys, is_nested_model) == 1) {
    return {*std::ranges::find_if(keys, is_nested_model)};
  }
  fail(ErrorKind::selection, "it holds several sets of weights. Choose one or more of: {}",
       key_options(keys));
}

Weights weights_under(std::span<const Entry> entries, const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (std::ranges::any_of(entries, [&](const Entry& entry) { return entry.is_under(key); })) {
      continue;
    }
    const std::vector<std::string> others = keys_where(entries, looks_like_weight);
    fail(ErrorKind::selection, "it has no tensors under {}{}", quote(key),
         others.empty() ? "" : ". It has: " + key_options(others));
  }
  const size_t prefix = keys.size() == 1 && !keys.front().empty() ? keys.front().size() + 1 : 0;
  Weights weights{.keys = keys};
  std::unordered_set<std::string_view> seen;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (std::ranges::none_of(keys, [&](const auto& key) { return entry.is_under(key); })) continue;
    if (!seen.insert(entry.name).second) {
      fail(ErrorKind::unsupported, "two of its tensors have the name {}", quote(entry.name));
    }
    weights.items.push_back({entry.name.substr(prefix < entry.name.size() ? prefix : 0), i});
  }
  return weights;
}

std::vector<std::string> other_weight_keys(std::span<const Entry> entries, const Weights& taken) {
  std::vector<bool> is_taken(entries.size());
  for (const Weights::Item& item : taken.items) is_taken[item.entry] = true;
  return distinct_keys(entries, [&](size_t i) -> std::optional<std::string> {
    if (is_taken[i] || !looks_like_weight(entries[i])) return std::nullopt;
    const std::string key = entries[i].key();
    // The empty key would select what is taken too.
    return key.empty() && !taken.items.empty() ? split(entries[i].name, '.').front() : key;
  });
}

std::string key_options(const std::vector<std::string>& keys) {
  constexpr size_t kMost = 6;
  std::vector<std::string> options;
  for (size_t i = 0; i < std::min(keys.size(), kMost); ++i) {
    options.push_back("--key " + shell_word(keys[i].substr(0, 200)));
  }
  if (keys.size() > kMost) options.push_back(fmt::format("and {} more", keys.size() - kMost));
  return join(options, ", ");
}

bool is_optimizer_key(std::string_view name) {
  return is_one_of(name, {"optimizer", "optimizers", "optim", "last_optimizer_state",
                          "optimizer_state", "optimizer_states", "optimizer_state_dict",
                          "optim_state", "optim_state_dict", "opt_state"});
}

}  // namespace ckavg
