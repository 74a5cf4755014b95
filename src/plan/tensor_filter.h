#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Applies --include and --exclude to the names in one set of weights.
///
/// Under several keys, each name starts with its key, as in "ema.head.weight". A pattern that
/// matches none of those names is tried without the key, so that "^head" means under two keys what
/// it means under one.
class TensorFilter {
 public:
  /// `options` must outlive the filter.
  TensorFilter(const Recipe::Tensors& options, const Weights& donors);

  [[nodiscard]] bool passes(std::string_view name) const;

  /// Whether some pattern is matched without the keys.
  [[nodiscard]] bool omits_keys() const;

  /// The expressions that match none of the donor's names.
  [[nodiscard]] const std::vector<std::string>& unmatched() const { return unmatched_; }

 private:
  struct Rule {
    const Pattern* pattern;
    bool omits_key = false;
  };

  Rule make_rule(const Pattern& pattern, const Weights& donors);
  [[nodiscard]] bool matches(const Rule& rule, std::string_view name) const;

  std::vector<std::string> prefixes_;  // Each key with a dot, if there are several keys.
  std::vector<Rule> include_;
  std::vector<Rule> exclude_;
  std::vector<std::string> unmatched_;
};

}  // namespace ckavg
