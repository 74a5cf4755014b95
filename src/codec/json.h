// JSON as people and Python save it. Files that work with values include <nlohmann/json.hpp> too.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace ckavg {

/// Objects sorted by key, with quick look-up.
using Json = nlohmann::json;
/// Objects in the order written, with slow look-up. For what people read.
using OrderedJson = nlohmann::ordered_json;

/// Parses text in UTF-8, or in UTF-16 with a byte-order mark. Python's NaN and Infinity give null.
/// A repeated key is an error.
Json parse_json(std::string_view text);

/// The object that a file holds. Errors name the file.
Json read_json_object(const std::filesystem::path& path);

template <typename Value, typename Out = OrderedJson>
Out or_null(const std::optional<Value>& value) {
  return value ? Out(*value) : Out();
}

/// Bytes that are not UTF-8 are replaced. A negative `indent` gives one line.
std::string to_text(const OrderedJson& value, int indent = -1);

/// `text` with the value of each member called `key` replaced by `value`, which is JSON too.
/// Members whose value is null, an object or an array are passed over. All else stays as it was.
std::string replace_json_values(std::string_view text, std::string_view key,
                                std::string_view value);

/// The value at a path such as "optimizer_history/-1/num_updates", where -1 is a list's last
/// element, or null. The typed forms are empty where the value has another type.
const Json& at_path(const Json& root, std::string_view path);
std::optional<double> number_at(const Json& root, std::string_view path);
std::optional<int64_t> integer_at(const Json& root, std::string_view path);
std::optional<std::string> text_at(const Json& root, std::string_view path);

}  // namespace ckavg
