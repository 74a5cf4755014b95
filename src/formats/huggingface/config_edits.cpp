#include "formats/huggingface/config_edits.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "codec/json.h"

namespace ckavg::huggingface {
namespace {

using Keys = std::span<const std::string_view>;
using NewValue = std::optional<std::string>;

// A part's config is any object at the top, or deeper one that only "*_config" keys lead to.
bool is_about_the_model(Keys keys) {
  const Keys owners = keys.first(keys.size() - 1);
  return std::ranges::all_of(owners, [&](std::string_view key) {
    return !key.starts_with("quantiz") && (owners.size() == 1 || key.ends_with("_config"));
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
  if (is_stated) return edited;
  // A config leaves the key out where it has the default, which for many models is to tie.
  const size_t start = edited.find('{') + 1;
  const bool is_empty = edited[edited.find_first_not_of(" \t\r\n", start)] == '}';
  return edited.insert(start, fmt::format("\n  \"{}\": false{}", kKey, is_empty ? "" : ","));
}

std::string with_total_size(std::string_view index, uint64_t bytes) {
  return edit_json(index, [&](Keys keys, std::string_view /*value*/) -> NewValue {
    if (keys.front() != "metadata" || keys.back() != "total_size") return std::nullopt;
    return std::to_string(bytes);
  });
}

}  // namespace ckavg::huggingface
