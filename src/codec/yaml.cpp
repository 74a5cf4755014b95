#include "codec/yaml.h"

#include <yaml.h>

#include <cmath>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg {
namespace {

std::string text_of(const yaml_char_t* text) {
  return text != nullptr ? reinterpret_cast<const char*>(text) : "";
}

// Converts an unquoted scalar to null, a boolean, a number or a string.
Json plain_value(const std::string& text) {
  const std::string word = lowercase(text);
  if (is_one_of(word, {"", "~", "null", ".nan", ".inf", "-.inf"})) return {};
  if (is_one_of(word, {"true", "false"})) return word == "true";
  if (const std::optional<int64_t> integer = parse_integer(text)) return *integer;
  const std::optional<double> number = parse_number(text);
  return number && std::isfinite(*number) ? Json(*number) : Json(text);
}

class YamlReader {
 public:
  YamlReader(std::string_view text, Aliases aliases) : aliases_(aliases) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const yaml_char_t*>(text.data()),
                                 text.size());
  }
  YamlReader(const YamlReader&) = delete;
  YamlReader& operator=(const YamlReader&) = delete;
  ~YamlReader() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  Json read_document() {
    next();  // The stream starts.
    if (next() != YAML_DOCUMENT_START_EVENT) return {};
    next();
    return read_node(0);
  }

 private:
  yaml_event_type_t next() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) == 0) {
      fail(ErrorKind::corrupt, "it is not YAML: {}, in line {}",
           parser_.problem != nullptr ? parser_.problem : "it cannot be parsed",
           parser_.problem_mark.line + 1);
    }
    return event_.type;
  }

  // Reads the node that begins at the current event.
  Json read_node(size_t depth) {
    limits::kNesting.check(depth);
    if (event_.type == YAML_SCALAR_EVENT) return read_scalar();
    if (event_.type == YAML_ALIAS_EVENT) return read_alias();
    const bool is_mapping = event_.type == YAML_MAPPING_START_EVENT;
    const std::string anchor =
        text_of(is_mapping ? event_.data.mapping_start.anchor : event_.data.sequence_start.anchor);
    Json node = is_mapping ? read_mapping(depth) : read_list(depth);
    if (!anchor.empty() && aliases_ == Aliases::all) {
      count_copy(node);
      anchors_[anchor] = node;
    }
    return node;
  }

  Json read_list(size_t depth) {
    Json list = Json::array();
    while (next() != YAML_SEQUENCE_END_EVENT) list.push_back(read_node(depth + 1));
    return list;
  }

  Json read_alias() {
    const std::string name = text_of(event_.data.alias.anchor);
    if (aliases_ == Aliases::all && !anchors_.contains(name))
      fail(ErrorKind::corrupt, "it has no anchor {}", quote(name));
    if (aliases_ == Aliases::all) count_copy(anchors_[name]);
    return anchors_[name];
  }

  // Counts a copy of `node` against a limit, because nested aliases grow exponentially, in size and
  // in depth.
  void count_copy(const Json& node) {
    constexpr uint64_t kMostCopied = uint64_t{64} << 10U;
    copied_ += node.dump(-1, ' ', false, Json::error_handler_t::replace).size();
    if (copied_ > kMostCopied)
      fail(ErrorKind::unsupported, "its anchors and aliases stand for more than 64 KiB");
  }

  Json read_scalar() {
    const auto& scalar = event_.data.scalar;
    const std::string text(reinterpret_cast<const char*>(scalar.value), scalar.length);
    Json value = scalar.style == YAML_PLAIN_SCALAR_STYLE ? plain_value(text) : Json(text);
    constexpr size_t kLongestRepeated = 100;
    if (scalar.anchor != nullptr && (text.size() <= kLongestRepeated || aliases_ == Aliases::all)) {
      anchors_[text_of(scalar.anchor)] = value;
    }
    return value;
  }

  Json read_mapping(size_t depth) {
    Json mapping = Json::object();
    while (next() != YAML_MAPPING_END_EVENT) {
      const Json key = read_node(depth + 1);
      next();
      Json value = read_node(depth + 1);
      if (key.is_structured() || key.is_null()) continue;
      const std::string name = key.is_string() ? key.get<std::string>() : key.dump();
      if (!mapping.emplace(name, std::move(value)).second) {
        fail(ErrorKind::corrupt, "it has the key {} twice", quote(name));
      }
    }
    return mapping;
  }

  Aliases aliases_;
  uint64_t copied_ = 0;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Json> anchors_;
};

}  // namespace

Json parse_yaml(std::string_view text, Aliases aliases) {
  limits::kYamlBytes.check(text.size());
  return text.empty() ? Json() : YamlReader(text, aliases).read_document();
}

Json read_yaml_mapping(const std::filesystem::path& path) {
  return in_file(path.native(), [&] {
    Json content = parse_yaml(read_small_file(path, limits::kYamlBytes));
    if (!content.is_object()) fail(ErrorKind::corrupt, "it holds no mapping. Did its save finish?");
    return content;
  });
}

}  // namespace ckavg
