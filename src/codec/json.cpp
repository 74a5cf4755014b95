#include "codec/json.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/bytes.h"
#include "store/files.h"

namespace ckavg {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

// Returns the first token of `text`: a string, a bare word, a run of whitespace or a punctuation
// mark.
std::string_view first_token(std::string_view text) {
  if (text.front() == '"') {
    size_t end = 1;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2U : 1U;
    return text.substr(0, end + 1);
  }
  const size_t end = contains(kSpace, text.substr(0, 1)) ? text.find_first_not_of(kSpace)
                                                         : text.find_first_of(" \t\r\n\"{}[]:,");
  return text.substr(0, std::max<size_t>(end, 1));
}

// Rewrites `text` token by token. Whitespace is copied unchanged.
template <typename Rewrite>
std::string map_tokens(std::string_view text, Rewrite rewrite) {
  std::string out;
  while (!text.empty()) {
    const std::string_view token = first_token(text);
    out += contains(kSpace, token.substr(0, 1)) ? token : rewrite(token);
    text.remove_prefix(token.size());
  }
  return out;
}

// Enforces what nlohmann's parser does not: unique keys, and limits on depth and on the number of
// values. That parser's callback could do the same, but takes quadratic time.
class Validator final : public nlohmann::json_sax<Json> {
 public:
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) {
      fail(ErrorKind::corrupt, "the JSON has the key {} twice", quote(name));
    }
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    fail(ErrorKind::corrupt, "it is not valid JSON: {}", printable(reason.substr(0, 200)));
  }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(int64_t /*value*/) override { return count(); }
  bool number_unsigned(uint64_t /*value*/) override { return count(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return count(); }
  bool string(std::string& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }

 private:
  bool count() {
    values_.spend(1);
    return true;
  }
  bool enter() {
    limits::kJsonDepth.check(keys_.size() + 1);
    keys_.emplace_back();
    return count();
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
  Allowance values_{limits::kJsonValues};
};

}  // namespace

bool has_byte_order_mark(std::string_view text) {
  return text.starts_with("\xef\xbb\xbf") || text.starts_with("\xfe\xff") ||
         text.starts_with("\xff\xfe");
}

// Windows PowerShell writes redirected output as UTF-16. A JSON escape can express any UTF-16 code
// unit, including a surrogate, so non-ASCII units are escaped and need no decoding.
std::string without_byte_order_mark(std::string_view text) {
  if (!has_byte_order_mark(text)) return std::string(text);
  if (text.starts_with("\xef\xbb\xbf")) return std::string(text.substr(3));
  const bool big_endian = text.starts_with("\xfe\xff");
  std::string narrow;
  for (ByteReader in(text.substr(2), "the UTF-16 text"); in.remaining() > 0;) {
    const auto stored = in.read<uint16_t>();
    const uint16_t unit = big_endian ? __builtin_bswap16(stored) : stored;
    narrow +=
        unit < 0x80 ? std::string(1, static_cast<char>(unit)) : fmt::format("\\u{:04x}", unit);
  }
  return narrow;
}

Json parse_json(std::string_view text) {
  const std::string strict = map_tokens(without_byte_order_mark(text), [](std::string_view token) {
    return is_one_of(token, {"NaN", "Infinity", "-Infinity"}) ? "null" : token;
  });
  Validator validator;
  Json::sax_parse(strict, &validator);
  return Json::parse(strict);
}

Json parse_json_if_sound(std::string_view text) {
  try {
    return parse_json(text);
  } catch (const Error&) {
    return {};
  }
}

Json read_json_object(const std::filesystem::path& path) {
  return in_file(path.native(), [&] {
    Json value = parse_json(read_small_file(path));
    if (!value.is_object()) fail(ErrorKind::corrupt, "it should hold a JSON object");
    return value;
  });
}

Json read_json_if_sound(const std::filesystem::path& path) {
  try {
    return is_file(path) ? read_json_object(path) : Json();
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return {};
  }
}

std::string to_text(const OrderedJson& value, int indent) {
  return value.dump(indent, ' ', true, OrderedJson::error_handler_t::replace);
}

std::string edit_json(std::string_view text, const JsonEdit& edit) {
  std::vector<std::string_view> keys;  // The current key of each open container, or "" for a list.
  std::string_view last;
  const std::string clean = without_byte_order_mark(text);
  std::string replacement;
  return map_tokens(clean, [&](std::string_view token) -> std::string_view {
    const std::string_view before = std::exchange(last, token);
    if (is_one_of(token, {"{", "["})) {
      keys.emplace_back();
    } else if (is_one_of(token, {"}", "]"}) && !keys.empty()) {
      keys.pop_back();
    } else if (token == ":" && !keys.empty()) {
      keys.back() = before.substr(1, before.size() - 2);
    } else if (before == ":") {
      replacement = edit(keys, token).value_or(std::string(token));
      return replacement;
    }
    return token;
  });
}

const Json& at_path(const Json& root, std::string_view path) {
  static const Json missing;
  const Json* value = &root;
  for (const std::string& step : path.empty() ? std::vector<std::string>() : split(path, '/')) {
    if (value->is_array() && !value->empty() && step == "-1") {
      value = &value->back();
    } else if (value->is_object() && value->contains(step)) {
      value = &value->at(step);
    } else {
      return missing;
    }
  }
  return *value;
}

std::optional<double> number_at(const Json& root, std::string_view path) {
  const Json& value = at_path(root, path);
  if (!value.is_number() || !std::isfinite(value.get<double>())) return std::nullopt;
  return value.get<double>();
}

std::optional<int64_t> integer_at(const Json& root, std::string_view path) {
  const Json& value = at_path(root, path);
  if (value.is_number_integer()) return value.get<int64_t>();
  const std::optional<double> number = number_at(value, "");
  if (!number || *number != std::trunc(*number) || std::abs(*number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*number);
}

std::optional<std::string> text_at(const Json& root, std::string_view path) {
  const Json& value = at_path(root, path);
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

}  // namespace ckavg
