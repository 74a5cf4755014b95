#include "frameworks/module_patterns.h"

#include <algorithm>
#include <cctype>
#include <limits>

namespace ckavg::lora {
namespace {

constexpr char kBlank = '\0';

bool is_special(char c) {
  return std::string_view(R"(\^$.|?*+()[]{})").find(c) != std::string_view::npos;
}

}  // namespace

ModulePatterns::ModulePatterns(const std::vector<std::string>& keys) {
  for (size_t i = 0; i < keys.size(); ++i) {
    if (add_literal(keys[i], i)) continue;
    // PEFT's own expression. Its two groups are kept, since a key may refer to groups by number.
    expressions_.emplace_back(i, Pattern(R"((.*\.)?()" + keys[i] + ')'));
    verbatim_.emplace(keys[i], i);
  }
}

// Returns false, and adds nothing, if the key needs a regular expression engine.
bool ModulePatterns::add_literal(std::string_view key, size_t index) {
  const bool is_anchored = key.starts_with('^');
  std::string text;
  Wildcards wildcards;
  for (size_t i = is_anchored ? 1 : 0; i < key.size(); ++i) {
    const bool is_last = i + 1 == key.size();
    if (key[i] == '.') {
      wildcards.push_back(text.size());
      text += kBlank;
    } else if (key[i] == '\\' && !is_last &&
               std::ispunct(static_cast<unsigned char>(key[i + 1])) != 0) {
      text += key[++i];
    } else if (!is_special(key[i])) {
      text += key[i];
    } else if (key[i] != '$' || !is_last) {
      return false;
    }
  }
  wildcards_by_length_[text.size()].insert(std::move(wildcards));
  (is_anchored ? whole_names_ : endings_).emplace(std::move(text), index);
  return true;
}

std::optional<size_t> ModulePatterns::find(std::string_view module) const {
  constexpr size_t kNone = std::numeric_limits<size_t>::max();
  size_t first = kNone;
  const auto look_up = [&](const auto& table, const std::string& text) {
    if (const auto found = table.find(text); found != table.end())
      first = std::min(first, found->second);
  };
  for (size_t start = 0; start <= module.size(); ++start) {
    if (start > 0 && module[start - 1] != '.') continue;
    const auto alike = wildcards_by_length_.find(module.size() - start);
    if (alike == wildcards_by_length_.end()) continue;
    for (const Wildcards& wildcards : alike->second) {
      std::string ending(module.substr(start));
      for (const size_t position : wildcards) ending[position] = kBlank;
      look_up(endings_, ending);
      if (start == 0) look_up(whole_names_, ending);
    }
  }
  for (const auto& [index, pattern] : expressions_) {
    if (index > first) break;
    if (pattern.match(module)) return index;
  }
  // If no key matches, PEFT takes a key that equals the name, such as "a+b" for the module "a+b".
  if (first == kNone) look_up(verbatim_, std::string(module));
  return first == kNone ? std::nullopt : std::optional(first);
}

std::string ModulePatterns::exact_key(std::string_view module) {
  std::string key = "^";
  for (const char c : module) key += is_special(c) ? std::string{'\\', c} : std::string{c};
  return key;
}

}  // namespace ckavg::lora
