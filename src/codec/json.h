// Parses and edits JSON, including the variants that people and Python write. A file that works
// with JSON values must also include <nlohmann/json.hpp>.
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

/// A JSON value whose objects are sorted by key, for quick look-up.
using Json = nlohmann::json;
/// A JSON value whose objects keep their insertion order, for output that people read. Look-up is
/// slow.
using OrderedJson = nlohmann::ordered_json;

bool has_byte_order_mark(std::string_view text);

/// Returns JSON `text` as UTF-8 with no byte-order mark. The input may be UTF-8 or marked UTF-16.
std::string without_byte_order_mark(std::string_view text);

/// Parses text in UTF-8, or in UTF-16 with a byte-order mark. Python's NaN and Infinity become
/// null. Throws if an object repeats a key.
Json parse_json(std::string_view text);

/// Like `parse_json`, but returns null if the text is not valid JSON.
Json parse_json_if_sound(std::string_view text);

/// Reads a file that must hold a JSON object. Errors name the file.
Json read_json_object(const std::filesystem::path& path);

/// Like `read_json_object`, but returns null if the file is absent or does not hold a valid JSON
/// object. A failure to read the file still throws. Meant for files that are only hints.
Json read_json_if_sound(const std::filesystem::path& path);

template <typename Value, typename Out = OrderedJson>
Out or_null(const std::optional<Value>& value) {
  return value ? Out(*value) : Out();
}

/// Serialises `value`, replacing bytes that are not valid UTF-8. With a negative `indent` the
/// result is one line.
std::string to_text(const OrderedJson& value, int indent = -1);

/// The callback of `edit_json`. Receives the keys that lead to a member, and the member's value as
/// JSON text. Returns the replacement text, or nullopt to keep the value.
using JsonEdit = std::function<std::optional<std::string>(std::span<const std::string_view> keys,
                                                          std::string_view value)>;

/// Calls `edit` for each object member whose value is a scalar, and returns the edited text. `text`
/// must be valid JSON. Everything else is preserved, including whitespace.
std::string edit_json(std::string_view text, const JsonEdit& edit);

/// Returns the value at a path such as "optimizer_history/-1/num_updates", where -1 is a list's
/// last element. Returns null if there is no such value. The typed variants return nullopt if the
/// value is missing or has another type.
const Json& at_path(const Json& root, std::string_view path);
std::optional<double> number_at(const Json& root, std::string_view path);
std::optional<int64_t> integer_at(const Json& root, std::string_view path);
std::optional<std::string> text_at(const Json& root, std::string_view path);

}  // namespace ckavg
