#include "formats/huggingface/config_edits.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "codec/json.h"

namespace ckavg::huggingface {
namespace {

using Keys = std::span<const std::string_view>;
using NewValue = std::optional<std::string>;

// Returns whether a member describes the model or a sub-model. A sub-model's config is any
// top-level object, or a deeper object that only "*_config" keys lead to. Quantisation settings
// never count.
bool is_about_the_model(Keys keys) {
  const Keys owners = keys.first(keys.size() - 1);
  return std::ranges::all_of(owners, [&](std::string_view key) {
    return !key.starts_with("quantiz") && (owners.size() == 1 || key.ends_with("_config"));
  });
}

// Returns whether a member belongs directly to the config of a language model that is part of a
// larger model.
bool is_in_language_config(Keys keys) {
  return keys.size() > 1 && is_about_the_model(keys) &&
         is_one_of(keys[keys.size() - 2],
                   {"text_config", "llm_config", "language_config", "decoder"});
}

std::string with_member(std::string config, std::string_view key, std::string_view value) {
  const size_t start = config.find('{') + 1;
  const bool is_empty = config[config.find_first_not_of(" \t\r\n", start)] == '}';
  return config.insert(start, fmt::format("\n  \"{}\": {}{}", key, value, is_empty ? "" : ","));
}

// Adds a member to each language model's config that lacks `key`. transformers omits a member that
// has its default value, and does not take that member from the top level.
std::string with_language_member(std::string_view config, std::string_view key,
                                 std::string_view value) {
  const auto owner_of = [](Keys keys) {
    return std::vector<std::string>(keys.begin(), keys.end() - 1);
  };
  std::set<std::vector<std::string>> having;
  edit_json(config, [&](Keys keys, std::string_view /*value*/) -> NewValue {
    if (keys.back() == key) having.insert(owner_of(keys));
    return std::nullopt;
  });
  return edit_json(config, [&](Keys keys, std::string_view before) -> NewValue {
    if (!is_in_language_config(keys) || !having.insert(owner_of(keys)).second) return std::nullopt;
    return fmt::format("{},\n{:{}}\"{}\": {}", before, "", 2 * keys.size(), key, value);
  });
}

}  // namespace

std::string with_dtype(std::string_view config, DType dtype) {
  return edit_json(config, [&](Keys keys, std::string_view value) -> NewValue {
    if (!is_one_of(keys.back(), {"dtype", "torch_dtype"}) || !contains(value, "float") ||
        !is_about_the_model(keys)) {
      return std::nullopt;
    }
    return fmt::format("\"{}\"", name_of(dtype));
  });
}

std::string with_untied_head(std::string_view config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  bool is_stated = false;
  std::string edited = edit_json(config, [&](Keys keys, std::string_view /*value*/) -> NewValue {
    if (keys.back() != kKey || !is_about_the_model(keys)) return std::nullopt;
    is_stated = is_stated || keys.size() == 1;
    return "false";
  });
  // A config omits the key if the value is the default, and many models tie by default.
  edited = with_language_member(edited, kKey, "false");
  return is_stated ? edited : with_member(edited, kKey, "false");
}

std::string with_vocabulary_size(std::string_view config, uint64_t before, uint64_t after) {
  constexpr std::string_view kKey = "vocab_size";
  bool is_stated = false;
  std::string edited = edit_json(config, [&](Keys keys, std::string_view value) -> NewValue {
    // A vision tower's vocabulary is one of image codes.
    if (!is_about_the_model(keys) || keys.front() == "vision_config") return std::nullopt;
    is_stated = is_stated || is_in_language_config(keys) || keys.back() == kKey;
    const bool is_size = is_one_of(keys.back(), {kKey, "decoder_vocab_size"});
    return is_size && value == std::to_string(before) ? NewValue(std::to_string(after))
                                                      : std::nullopt;
  });
  edited = with_language_member(edited, kKey, std::to_string(after));
  return is_stated ? edited : with_member(edited, kKey, std::to_string(after));
}

std::string with_total_size(std::string_view index, uint64_t bytes) {
  return edit_json(index, [&](Keys keys, std::string_view /*value*/) -> NewValue {
    if (keys.front() != "metadata" || keys.back() != "total_size") return std::nullopt;
    return std::to_string(bytes);
  });
}

}  // namespace ckavg::huggingface
