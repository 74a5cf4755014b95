#pragma once

#include <string>
#include <string_view>
#include <unordered_set>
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
  /// `options` and `model` must outlive the filter. With `allows_key`, a pattern may name the
  /// model's one key too, as it may when the model is only one of several sets of weights.
  TensorFilter(const Recipe::Tensors& options, const Weights& model, bool allows_key = false);

  /// Returns whether the patterns select the model's tensor `name`.
  [[nodiscard]] bool passes(std::string_view name) const;

  /// Like `passes`, for a tensor of a set other than the model. An EMA's "ema_model.head.weight"
  /// gets the same answer as the model's "head.weight". A pattern that matches nothing in the model
  /// is also tried with the key.
  [[nodiscard]] bool passes_in(const std::string& key, const std::string& name);

  /// Returns the name in the model that `name` ends with, or an empty string.
  [[nodiscard]] std::string_view name_in_model(std::string_view name) const;

  /// Returns whether some of the model's tensors pass and others do not.
  [[nodiscard]] bool divides_model() const;

  [[nodiscard]] const Weights& model() const { return model_; }

  /// Returns whether some pattern is matched without the keys.
  [[nodiscard]] bool omits_keys() const;

  /// Returns the expressions that match none of the donor's names.
  [[nodiscard]] std::vector<std::string> unmatched() const;

 private:
  struct Rule {
    const Pattern* pattern;
    bool omits_key = false;
    bool adds_key = false;
    bool matches_model = true;
    bool matches_further_set = false;
  };

  [[nodiscard]] Rule make_rule(const Pattern& pattern, bool allows_key) const;
  [[nodiscard]] bool matches(const Rule& rule, std::string_view name) const;

  const Weights& model_;
  std::unordered_set<std::string_view> model_names_;
  std::vector<std::string> prefixes_;  // Each key with a dot, if there are several keys.
  std::vector<Rule> include_;
  std::vector<Rule> exclude_;
};

}  // namespace ckavg
