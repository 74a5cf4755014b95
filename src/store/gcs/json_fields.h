// Reading Google's JSON, in which any field may be absent.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace ckavg::gcs {

using Json = nlohmann::json;

/// Parses `text`. Returns an empty object if the text is not a JSON object.
inline Json parse_object(const std::string& text) {
  Json parsed = Json::parse(text, nullptr, false);
  if (!parsed.is_object()) return Json::object();
  return parsed;
}

/// Returns the field, or JSON null if `object` is not an object or lacks the field.
inline const Json& field_of(const Json& object, const char* name) {
  static const Json none;
  return object.contains(name) ? object.at(name) : none;
}

/// Returns a string or integer field as text, since Google and its emulators differ in which type
/// they send. Returns "" for anything else.
inline std::string text_of(const Json& object, const char* name) {
  const Json& value = field_of(object, name);
  if (value.is_number_integer()) return value.dump();
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace ckavg::gcs
