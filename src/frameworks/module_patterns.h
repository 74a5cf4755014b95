#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/pattern.h"

namespace ckavg::lora {

/// The keys of PEFT's `rank_pattern` or `alpha_pattern`. Each key is a regular expression, and
/// applies to a module if it matches the module's whole name or an ending that follows a dot. So
/// "q_proj" applies to "layers.0.q_proj", and not to "layers.0.kq_proj".
///
/// A config may name each of tens of thousands of modules. Keys that are plain names are therefore
/// looked up in a hash table, and only the other keys are tried one by one.
class ModulePatterns {
 public:
  /// Throws a usage error if a key is not a valid regular expression.
  explicit ModulePatterns(const std::vector<std::string>& keys);

  /// Returns the index of the first key that applies to the module, if any.
  [[nodiscard]] std::optional<size_t> find(std::string_view module) const;

  /// Returns a key that applies to this module's name and to no other name.
  static std::string exact_key(std::string_view module);

 private:
  // The positions of a key's unescaped dots, each of which matches any character.
  using Wildcards = std::vector<size_t>;

  bool add_literal(std::string_view key, size_t index);

  // Both maps lead from a key's text, with each wildcard blanked out, to the key's index.
  std::unordered_map<std::string, size_t> endings_;
  std::unordered_map<std::string, size_t> whole_names_;  // The keys that start with '^'.

  std::unordered_map<size_t, std::set<Wildcards>> wildcards_by_length_;
  std::vector<std::pair<size_t, Pattern>> expressions_;
  std::unordered_map<std::string, size_t> verbatim_;  // The expressions again, by their text.
};

}  // namespace ckavg::lora
