// Finding the weights among a checkpoint's entries. A key is the start of an entry's dotted name.
#pragma once

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// Losses, counters and random states are saved as tensors too, but not as floating arrays.
bool looks_like_weight(const Entry& entry);

/// The keys of the sets that hold a `wanted` entry, each once.
std::vector<std::string> keys_where(std::span<const Entry> entries, bool (*wanted)(const Entry&));

/// Under one key, names are relative to it. Under several, they keep their keys.
Weights weights_under(std::span<const Entry> entries, const std::vector<std::string>& keys);

/// The key that selects a tensor's set and nothing else. For one at the top, that is its own name.
std::string selecting_key(const Entry& entry);

/// The keys of what looks like weights, other than the entries that are `taken`.
std::vector<std::string> other_weight_keys(std::span<const Entry> entries,
                                           const std::vector<bool>& taken);

/// Whether `name` is `key`, or starts with `key` and a dot or a slash. No name is within "".
bool is_within_key(std::string_view name, std::string_view key);

/// Those of `keys` that are within `outer`, without that start.
std::vector<std::string> keys_within(const std::vector<std::string>& keys, std::string_view outer);

/// The longest of `names` that is `name` or an ending of it after a dot, or else empty. This finds
/// the model's "fc.weight" in an EMA's "ema_model.fc.weight".
std::string_view find_ending(std::string_view name,
                             const std::unordered_set<std::string_view>& names);

/// "--key ema, --key disc".
std::string key_options(const std::vector<std::string>& keys);

/// Whether frameworks save an optimizer under `name`, at the top of a checkpoint.
bool is_optimizer_key(std::string_view name);

}  // namespace ckavg
