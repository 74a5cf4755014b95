#include "model/weight_keys.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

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

}  // namespace

bool looks_like_weight(const Entry& entry) {
  if (entry.role != Role::weight) return false;
  const Tensor* tensor = entry.tensor();
  return tensor == nullptr ||
         (family_of(component_of(tensor->dtype())) == Family::real && volume(tensor->shape()) > 1);
}

std::vector<std::string> keys_where(std::span<const Entry> entries, bool (*wanted)(const Entry&)) {
  return distinct_keys(entries, [&](size_t i) {
    return wanted(entries[i]) ? std::optional(entries[i].key()) : std::nullopt;
  });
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

std::string selecting_key(const Entry& entry) {
  const std::string key = entry.key();
  return key.empty() ? split(entry.name, '.').front() : key;
}

std::vector<std::string> other_weight_keys(std::span<const Entry> entries,
                                           const std::vector<bool>& taken) {
  return distinct_keys(entries, [&](size_t i) {
    return !taken[i] && looks_like_weight(entries[i]) ? std::optional(selecting_key(entries[i]))
                                                      : std::nullopt;
  });
}

bool is_within_key(std::string_view name, std::string_view key) {
  return !key.empty() && name.starts_with(key) &&
         (name.size() == key.size() || name[key.size()] == '.' || name[key.size()] == '/');
}

std::vector<std::string> keys_within(const std::vector<std::string>& keys, std::string_view outer) {
  if (outer.empty()) return keys;
  std::vector<std::string> inner;
  for (const std::string& key : keys) {
    if (key != outer && is_within_key(key, outer)) inner.push_back(key.substr(outer.size() + 1));
  }
  return inner;
}

std::string_view find_ending(std::string_view name,
                             const std::unordered_set<std::string_view>& names) {
  while (!names.contains(name)) {
    const size_t dot = name.find('.');
    if (dot == std::string_view::npos) return {};
    name.remove_prefix(dot + 1);
  }
  return name;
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
