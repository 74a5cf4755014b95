#include "plan/tensor_filter.h"

#include <algorithm>

namespace ckavg {

TensorFilter::TensorFilter(const Recipe::Tensors& options, const Weights& donors) {
  for (const std::string& key : donors.keys) {
    if (donors.keys.size() > 1) prefixes_.push_back(key + '.');
  }
  for (const Pattern& pattern : options.include) include_.push_back(make_rule(pattern, donors));
  for (const Pattern& pattern : options.exclude) exclude_.push_back(make_rule(pattern, donors));
}

TensorFilter::Rule TensorFilter::make_rule(const Pattern& pattern, const Weights& donors) {
  for (const bool omits_key : {false, true}) {
    const Rule rule = {&pattern, omits_key};
    const auto is_matched = [&](const Weights::Item& item) { return matches(rule, item.name); };
    if (std::ranges::any_of(donors.items, is_matched)) return rule;
  }
  // The pattern may still be meant for a tensor that only another input has.
  unmatched_.push_back(pattern.expression());
  return {&pattern};
}

bool TensorFilter::matches(const Rule& rule, std::string_view name) const {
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

bool TensorFilter::omits_keys() const {
  return std::ranges::any_of(include_, &Rule::omits_key) ||
         std::ranges::any_of(exclude_, &Rule::omits_key);
}

}  // namespace ckavg
