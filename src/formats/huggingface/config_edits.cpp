#include "formats/huggingface/config_edits.h"

#include <fmt/format.h>

#include <algorithm>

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

std::string with_member(std::string config, std::string_view key, std::string_view value) {
  const size_t start = config.find('{') + 1;
  const bool is_empty = config[config.find_first_not_of(" \t\r\n", start)] == '}';
  return config.insert(start, fmt::format("\n  \"{}\": {}{}", key, value, is_empty ? "" : ","));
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
  return is_stated ? edited : with_member(edited, kKey, "false");
}

std::string with_vocabulary_size(std::string_view config, uint64_t before, uint64_t after) {
  constexpr std::string_view kKey = "vocab_size";
  bool is_stated = false;
  const std::string edited = edit_json(config, [&](Keys keys, std::string_view value) -> NewValue {
    if (keys.back() != kKey || !is_about_the_model(keys)) return std::nullopt;
    is_stated = is_stated || keys.size() == 1 || value == std::to_string(before);
    return value == std::to_string(before) ? NewValue(std::to_string(after)) : std::nullopt;
  });
  return is_stated ? edited : with_member(edited, kKey, std::to_string(after));
}

std::string with_total_size(std::string_view index, uint64_t bytes) {
  return edit_json(index, [&](Keys keys, std::string_view /*value*/) -> NewValue {
    if (keys.front() != "metadata" || keys.back() != "total_size") return std::nullopt;
    return std::to_string(bytes);
  });
}

}  // namespace ckavg::huggingface
