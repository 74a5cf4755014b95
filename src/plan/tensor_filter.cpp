#include "plan/tensor_filter.h"

#include <algorithm>

#include "model/weight_keys.h"

namespace ckavg {

TensorFilter::TensorFilter(const Recipe::Tensors& options, const Weights& model, bool allows_key)
    : model_(model) {
  for (const std::string& key : model.keys) {
    if (model.keys.size() > 1) prefixes_.push_back(key + '.');
  }
  for (const Weights::Item& item : model.items) model_names_.insert(item.name);
  for (const Pattern& pattern : options.include) include_.push_back(make_rule(pattern, allows_key));
  for (const Pattern& pattern : options.exclude) exclude_.push_back(make_rule(pattern, allows_key));
}

TensorFilter::Rule TensorFilter::make_rule(const Pattern& pattern, bool allows_key) const {
  for (const Rule rule : {Rule{&pattern}, Rule{.pattern = &pattern, .omits_key = true},
                          Rule{.pattern = &pattern, .adds_key = allows_key}}) {
    const auto is_matched = [&](const Weights::Item& item) { return matches(rule, item.name); };
    if (std::ranges::any_of(model_.items, is_matched)) return rule;
  }
  // The pattern may still be meant for a further set, or for a tensor that only another input has.
  return {.pattern = &pattern, .matches_model = false};
}

bool TensorFilter::matches(const Rule& rule, std::string_view name) const {
  if (rule.adds_key) return rule.pattern->occurs_in(model_.keys.front() + '.' + std::string(name));
  if (!rule.omits_key) return rule.pattern->occurs_in(name);
  return std::ranges::any_of(prefixes_, [&](const std::string& prefix) {
    return name.starts_with(prefix) && rule.pattern->occurs_in(name.substr(prefix.size()));
  });
}

bool TensorFilter::passes(std::string_view name) const {
  const auto applies = [&](const Rule& rule) { return matches(rule, name); };
  return (include_.empty() || std::ranges::any_of(include_, applies)) &&
         std::ranges::none_of(exclude_, applies);
}

bool TensorFilter::passes_in(const std::string& key, const std::string& name) {
  const std::string_view in_model = name_in_model(name);
  const auto applies = [&](Rule& rule) {
    if (rule.matches_model && !rule.adds_key)
      return rule.pattern->occurs_in(in_model.empty() ? name : in_model);
    const bool is_match =
        rule.pattern->occurs_in(name) || rule.pattern->occurs_in(key + '.' + name);
    rule.matches_further_set = rule.matches_further_set || is_match;
    return is_match;
  };
  const auto included = std::ranges::count_if(include_, applies);
  return std::ranges::count_if(exclude_, applies) == 0 && (include_.empty() || included > 0);
}

std::string_view TensorFilter::name_in_model(std::string_view name) const {
  return find_ending(name, model_names_);
}

bool TensorFilter::divides_model() const {
  const auto passing = std::ranges::count_if(
      model_.items, [&](const Weights::Item& item) { return passes(item.name); });
  return passing > 0 && passing < std::ssize(model_.items);
}

std::vector<std::string> TensorFilter::unmatched() const {
  std::vector<std::string> expressions;
  for (const std::vector<Rule>* rules : {&include_, &exclude_}) {
    for (const Rule& rule : *rules) {
      if (!rule.matches_model && !rule.matches_further_set)
        expressions.push_back(rule.pattern->expression());
    }
  }
  return expressions;
}

bool TensorFilter::omits_keys() const {
  return std::ranges::any_of(include_, &Rule::omits_key) ||
         std::ranges::any_of(exclude_, &Rule::omits_key);
}

}  // namespace ckavg
