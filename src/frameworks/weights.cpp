#include "frameworks/weights.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

using Keys = std::vector<std::string>;

// The keys under which scripts store the model, in order of preference.
constexpr auto kUsualKeys = std::to_array<std::string_view>(
    {"model", "state_dict", "model_state_dict", "module", "model_state", "models", "net", "network",
     "model_weights", "weights", "params", "generator"});

// Returns whether `key` is a container that holds weights. A bare state dict whose names start with
// "model." has no container called "model".
bool has_container(const Checkpoint& checkpoint, std::string_view key) {
  return std::ranges::any_of(checkpoint.entries, [&](const Entry& entry) {
    const auto is_container = [&](const Segment& segment) {
      return segment.end >= key.size() && segment.kind != Segment::Kind::list;
    };
    return entry.role == Role::weight && entry.is_under(key) &&
           std::ranges::any_of(entry.path, is_container);
  });
}

bool is_one_module(const Checkpoint& checkpoint) {
  if (checkpoint.entries.empty()) return false;
  const TensorPath& path = checkpoint.entries.front().path;
  return !path.empty() && path.front().kind == Segment::Kind::module;
}

// Returns the key of every set of tensors that could be the model.
Keys candidate_keys(const Checkpoint& checkpoint) {
  Keys keys = keys_where(checkpoint.entries, [](const Entry& entry) {
    return looks_like_weight(entry) && !entry.is_in_side_file();
  });
  if (!keys.empty()) return keys;
  return keys_where(checkpoint.entries,
                    [](const Entry& entry) { return entry.role == Role::weight; });
}

// Returns the model's keys. Returns none if the checkpoint has no weights, or has several sets and
// no usual key singles one out.
Keys evident_keys(const Checkpoint& checkpoint) {
  // A pickled module is one model, even if one of its children is called "model".
  if (is_one_module(checkpoint)) return {""};
  const Profile& profile = recognise(checkpoint.path, checkpoint.metadata);
  for (const std::string& key : profile.model_keys) {
    if (profile.is_flat || has_container(checkpoint, key)) return {key};
  }
  for (const std::string_view key : kUsualKeys) {
    if (!has_container(checkpoint, key)) continue;
    // Many translation toolkits keep the output layer apart from the rest of the model.
    if (key == "model" && has_container(checkpoint, "generator")) return {"model", "generator"};
    return {std::string(key)};
  }
  Keys keys = candidate_keys(checkpoint);
  if (keys.size() == 1) return keys;
  std::erase_if(keys, [](const std::string& key) {
    return std::ranges::count(kUsualKeys, split(key, '.').back()) == 0;
  });
  return keys.size() == 1 ? keys : Keys();
}

Keys model_keys(const Checkpoint& checkpoint) {
  const Keys keys = evident_keys(checkpoint);
  if (keys.empty()) ask_for_key(candidate_keys(checkpoint));
  return keys;
}

// Returns `keys`, or no keys if the user gave the framework's model key but the format has removed
// it. A sharded folder presents the model's tensors under no key, although each of its files stores
// them under the framework's key.
Keys without_implicit_model_key(Keys keys, const Checkpoint& checkpoint) {
  if (keys.size() != 1 || !checkpoint.knows_its_model()) return keys;
  const auto is_under_key = [&](const Entry& entry) { return entry.is_under(keys.front()); };
  const Keys& usual = recognise(checkpoint.path, checkpoint.metadata).model_keys;
  const bool means_model = std::ranges::count(usual, keys.front()) > 0 &&
                           std::ranges::none_of(checkpoint.entries, is_under_key);
  return means_model ? Keys() : keys;
}

// `is_nested` is true if the key leads to a mapping. "loss" may then be a layer with weights of its
// own, and "scaler" the mean and the variance of the features.
bool is_bookkeeping_key(const std::string& key, bool is_nested) {
  static const Pattern state(R"(scheduler|(^|[^a-z])rngs?([^a-z]|$|state)|^random_state)");
  if (!is_nested && (key.ends_with("scaler") || is_one_of(key, {"loss", "train_loss", "val_loss"})))
    return true;
  return state.occurs_in(key.substr(0, 100)) || key.ends_with("losses") ||
         key.ends_with("history") || is_one_of(key, {"amp", "sampler", "dataloader", "metrics"});
}

}  // namespace

Weights find_weights(const Checkpoint& checkpoint, const Keys& keys) {
  return in_file(checkpoint.path.native(), [&] {
    const bool must_guess = keys.empty() && !checkpoint.knows_its_model();
    return checkpoint.weights(must_guess ? model_keys(checkpoint)
                                         : without_implicit_model_key(keys, checkpoint));
  });
}

Weights find_evident_model(const Checkpoint& checkpoint) {
  try {
    return find_weights(checkpoint, {});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::selection) throw;
    return {};
  }
}

void ask_for_key(const Keys& keys) {
  if (keys.empty())
    fail(ErrorKind::selection, "it holds no weights, so there is nothing to average");
  fail(ErrorKind::selection, "it holds several sets of weights. Choose one or more of: {}",
       key_options(keys));
}

Weights find_loaded_weights(const Checkpoint& checkpoint) {
  const std::string& key = recognise(checkpoint.path, checkpoint.metadata).preferred_key;
  return find_weights(checkpoint,
                      !key.empty() && has_container(checkpoint, key) ? Keys{key} : Keys{});
}

EntriesByName weights_by_name(const Checkpoint& checkpoint) {
  EntriesByName entries;
  try {
    for (const auto& [name, entry] : find_loaded_weights(checkpoint).items) {
      if (checkpoint.entries[entry].role == Role::weight)
        entries[name] = &checkpoint.entries[entry];
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::selection) throw;
    for (const Entry& entry : checkpoint.entries) {
      if (entry.role == Role::weight) entries[entry.name] = &entry;
    }
  }
  return entries;
}

bool is_bookkeeping(const Entry& entry, const Profile& profile) {
  const size_t start =
      entry.is_in_side_file() ? std::min(entry.path.front().end + 1, entry.name.size()) : 0;
  const std::vector<std::string> parts = split(lowercase(entry.name.substr(start)), '.');
  if (std::ranges::count(profile.bookkeeping_keys, parts.front()) > 0) return true;
  // A layer may have any name, so only the outermost keys count, as in "extra_state.metrics.loss".
  const bool is_wrapped = is_one_of(parts.front(), {"extra_state", "state", "train_state", "meta"});
  return is_bookkeeping_key(parts.front(), parts.size() > 1) ||
         (is_wrapped && parts.size() > 1 && is_bookkeeping_key(parts[1], parts.size() > 2));
}

}  // namespace ckavg
