#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// A regular expression over bytes, matched by PCRE2, which reads nearly all of Python's syntax and
/// of ECMAScript's. Copies are cheap, and any number of threads may match at once.
///
/// A match throws an `unsupported` Error if the text is too long, or if it backtracks past a limit,
/// as "(a+)+$" can.
class Pattern {
 public:
  /// The text of each group. A group that took no part in the match is empty.
  using Groups = std::vector<std::string>;

  /// The limit on backtracking applies to each starting position, so the text is bounded too.
  static constexpr size_t kLongestText = 4096;

  /// Throws a usage error if the expression is malformed.
  explicit Pattern(const std::string& expression);

  [[nodiscard]] const std::string& expression() const;
  [[nodiscard]] size_t group_count() const;

  /// Returns the groups if all of `text` matches, and nullopt otherwise.
  [[nodiscard]] std::optional<Groups> match(std::string_view text) const;

  /// Returns the groups of each match within `text`.
  [[nodiscard]] std::vector<Groups> find_all(std::string_view text) const;

  /// Returns `text` with each match replaced. In `replacement`, $1 or \1 stands for the first
  /// group, $& for the whole match, and $$ for a dollar sign.
  [[nodiscard]] std::string replace(std::string_view text, std::string_view replacement) const;

  [[nodiscard]] bool occurs_in(std::string_view text) const;

 private:
  struct Compiled;
  class Matches;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace ckavg
