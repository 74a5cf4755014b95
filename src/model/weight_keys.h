// Finding the weights among a checkpoint's entries. A key is the start of an entry's dotted name.
#pragma once

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// Returns whether the entry has the role of a weight, and is either opaque or a floating-point
/// array of several elements. That excludes losses, counters and random states, which are tensors
/// too.
bool looks_like_weight(const Entry& entry);

/// Returns the distinct keys of the sets that hold a `wanted` entry.
std::vector<std::string> keys_where(std::span<const Entry> entries, bool (*wanted)(const Entry&));

/// Returns the entries under `keys`, and throws if a key selects nothing. With one key, the names
/// are relative to that key. With several, the names are complete.
Weights weights_under(std::span<const Entry> entries, const std::vector<std::string>& keys);

/// Returns the key that selects a tensor's set and nothing else. For a top-level tensor, that key
/// is the first component of its name.
std::string selecting_key(const Entry& entry);

/// Returns the keys of the entries that look like weights and are not `taken`.
std::vector<std::string> other_weight_keys(std::span<const Entry> entries,
                                           const std::vector<bool>& taken);

/// Whether `name` is `key`, or starts with `key` and a dot or a slash. No name is within "".
bool is_within_key(std::string_view name, std::string_view key);

/// Returns the `keys` that are within `outer`, with that prefix removed.
std::vector<std::string> keys_within(const std::vector<std::string>& keys, std::string_view outer);

/// Returns the longest of `names` that equals `name` or a suffix of `name` after a dot, or else "".
/// For example, this finds the model's "fc.weight" in an EMA's "ema_model.fc.weight".
std::string_view find_ending(std::string_view name,
                             const std::unordered_set<std::string_view>& names);

/// Formats keys for a message, as "--key ema, --key disc".
std::string key_options(const std::vector<std::string>& keys);

/// Whether frameworks save an optimizer under `name`, at the top of a checkpoint.
bool is_optimizer_key(std::string_view name);

}  // namespace ckavg
