// JSON as people and Python save it. Files that work with values include <nlohmann/json.hpp> too.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace ckavg {

/// Objects sorted by key, with quick look-up.
using Json = nlohmann::json;
/// Objects in the order written, with slow look-up. For what people read.
using OrderedJson = nlohmann::ordered_json;

bool has_byte_order_mark(std::string_view text);

/// The same JSON in UTF-8 with no mark.
std::string without_byte_order_mark(std::string_view text);

/// Parses text in UTF-8, or in UTF-16 with a byte-order mark. Python's NaN and Infinity give null.
/// A repeated key is an error.
Json parse_json(std::string_view text);

/// The same, but null where the text is not JSON.
Json parse_json_if_sound(std::string_view text);

/// The object that a file holds. Errors name the file.
Json read_json_object(const std::filesystem::path& path);

/// The same, but null where the file is absent or holds something else. For files that are only
/// hints.
Json read_json_if_sound(const std::filesystem::path& path);

template <typename Value, typename Out = OrderedJson>
Out or_null(const std::optional<Value>& value) {
  return value ? Out(*value) : Out();
}

/// Bytes that are not UTF-8 are replaced. A negative `indent` gives one line.
std::string to_text(const OrderedJson& value, int indent = -1);

/// Is given the keys that lead to a member and its value as JSON text, and may give a new value.
using JsonEdit = std::function<std::optional<std::string>(std::span<const std::string_view> keys,
                                                          std::string_view value)>;

/// Calls `edit` for each member of valid JSON that is not an object or a list. All else stays as it
/// was, down to the spaces.
std::string edit_json(std::string_view text, const JsonEdit& edit);

/// The value at a path such as "optimizer_history/-1/num_updates", where -1 is a list's last
/// element, or null. The typed forms are empty where the value has another type.
const Json& at_path(const Json& root, std::string_view path);
std::optional<double> number_at(const Json& root, std::string_view path);
std::optional<int64_t> integer_at(const Json& root, std::string_view path);
std::optional<std::string> text_at(const Json& root, std::string_view path);

}  // namespace ckavg
