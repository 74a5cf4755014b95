#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// An ECMAScript regular expression. It keeps <regex>, which is slow to compile, in one file.
class Pattern {
 public:
  using Groups = std::vector<std::string>;

  /// The matcher recurses once a character, so longer text is refused.
  static constexpr size_t kLongestText = 4096;

  /// A malformed expression is a usage error.
  explicit Pattern(const std::string& expression);

  [[nodiscard]] size_t group_count() const;

  /// The groups, if all of `text` matches.
  [[nodiscard]] std::optional<Groups> match(std::string_view text) const;

  /// The groups of each match within `text`.
  [[nodiscard]] std::vector<Groups> find_all(std::string_view text) const;

  /// `text` with each match replaced. In `replacement`, $1 or \1 stands for the first group.
  [[nodiscard]] std::string replace(std::string_view text, std::string_view replacement) const;

  [[nodiscard]] bool occurs_in(std::string_view text) const { return !find_all(text).empty(); }

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace ckavg
