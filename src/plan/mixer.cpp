#include "plan/mixer.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/tensor_names.h"

namespace ckavg {
namespace {

// Splits "model.layers.3.mlp.weight" into "model.layers." and 3.
std::optional<std::pair<std::string, int64_t>> layer_of(const std::string& name) {
  static const Pattern numbered(R"(((?:.*?\.)??)(\d{1,9})\..*)");
  const std::optional<Pattern::Groups> groups = numbered.match(name);
  if (!groups) return std::nullopt;
  return std::pair(groups->front(), parse_integer(groups->back()).value_or(0));
}

ValuePtr with_mixing(const ValuePtr& value, const Arithmetic& weights, Method method,
                     const Mixing& mixing) {
  Value mixed = *value;
  if (auto* join = std::get_if<Join>(&mixed.op)) {
    for (Join::Block& block : join->blocks)
      block.value = with_mixing(block.value, weights, method, mixing);
    return std::make_shared<Value>(std::move(mixed));
  }
  auto* sum = std::get_if<Sum>(&mixed.op);
  if (sum == nullptr || sum->how.get() != &weights) return value;
  // SLERP does not apply to integers and complex numbers, which are interpolated linearly.
  if (method == Method::slerp && family_of(value->dtype) == Family::real && sum->from.size() == 2) {
    Merge merge{.method = method, .mixing = mixing};
    for (const Tensor* tensor : sum->from)
      merge.inputs.push_back(Value::copy_of(value->name, *tensor));
    mixed.op = Value::merged(value->name, value->shape, std::move(merge))->op;
  } else {
    Arithmetic how = Arithmetic::weighted(mixing.weights, mixing.normalize);
    how.sum_in_float64 = weights.sum_in_float64;
    sum->how = std::make_shared<Arithmetic>(std::move(how));
  }
  return std::make_shared<Value>(std::move(mixed));
}

}  // namespace

Mixer::Mixer(const Recipe& recipe, Mixing usual)
    : recipe_(recipe), usual_(std::move(usual)), has_matched_(recipe.merging.weights_for.size()) {
  const Recipe::Merging& merging = recipe.merging;
  const size_t count = usual_.weights.size();
  const bool is_lone = count == 1 && merging.allows_one_input;
  if (merging.method == Method::slerp && count != 2 && !is_lone)
    fail(ErrorKind::usage, "--method slerp takes two inputs, and not {}", count);
  if (merging.method == Method::model_stock && count < 2 && !is_lone)
    fail(ErrorKind::usage, "--method model-stock takes two inputs or more");
  if (merging.method == Method::model_stock &&
      std::ranges::count(usual_.weights, usual_.weights.front()) != std::ssize(usual_.weights))
    fail(ErrorKind::usage, "--method model-stock takes inputs of equal weight, and these differ");
  for (const auto& [pattern, weights] : merging.weights_for) {
    if (weights.size() == count) continue;
    fail(ErrorKind::usage, "--weights-for {} gives {} for {}", quote(pattern.expression()),
         count_of(weights.size(), "weight"), count_of(count, "input"));
  }
  if (is_sparse(merging.method)) usual_.densities.assign(count, merging.density.value_or(1));
  usual_.scale = merging.scale.value_or(1);
  usual_.rescale = drops_at_random(merging.method);
}

void Mixer::count_layers(const Weights& model) {
  for (const Weights::Item& item : model.items) {
    if (const auto layer = layer_of(item.name))
      last_layers_[layer->first] = std::max(last_layers_[layer->first], layer->second);
  }
}

// Returns the tensor's depth in the model, from 0 to 1. As in mergekit, a tensor outside the layers
// has depth 0, and that includes the head.
double Mixer::depth_of(const std::string& name) const {
  const auto layer = layer_of(name);
  const auto last = layer ? last_layers_.find(layer->first) : last_layers_.end();
  if (!layer || last == last_layers_.end()) return 0;
  return last->second == 0 ? 1
                           : static_cast<double>(layer->second) / static_cast<double>(last->second);
}

Mixing Mixer::mixing_of(const std::vector<std::string>& names) {
  const Recipe::Merging& merging = recipe_.merging;
  if (!merging.script && merging.weights_for.empty()) return usual_;
  Mixing mixing =
      merging.script ? merging.script->mixing_of(names.front(), depth_of(names.front())) : usual_;
  // The rules are applied in reverse, so that the first matching rule wins.
  for (size_t i = merging.weights_for.size(); i-- > 0;) {
    const WeightsFor& rule = merging.weights_for[i];
    if (std::ranges::none_of(names,
                             [&](const std::string& name) { return rule.pattern.occurs_in(name); }))
      continue;
    has_matched_[i] = true;
    mixing.weights = rule.weights;
    mixing.normalize = recipe_.weighing.normalize;
  }
  auto mix = std::ranges::find_if(mixes_, [&](const TensorMix& known) {
    return known.weights == mixing.weights && known.densities == mixing.densities &&
           known.scale == mixing.scale && known.normalize == mixing.normalize;
  });
  if (mix == mixes_.end())
    mix =
        mixes_.insert(mix, {{}, mixing.weights, mixing.densities, mixing.scale, mixing.normalize});
  std::ranges::copy(names, std::back_inserter(mix->names));
  return mixing;
}

void Mixer::finish(Plan& plan) && {
  plan.mixes = std::move(mixes_);
  for (size_t i = 0; i < has_matched_.size(); ++i) {
    if (has_matched_[i]) continue;
    plan.diagnostics.add(Code::unmatched_pattern,
                         "--weights-for {} matches no tensor that is merged",
                         quote(recipe_.merging.weights_for[i].pattern.expression()));
  }
}

void apply_mixings(std::span<const CheckpointPtr> inputs, const Recipe& recipe,
                   const Arithmetic& weights, Mixer mixer, Plan& plan) {
  if (std::ranges::any_of(plan.weights.items, is_lora_factor, &Weights::Item::name)) {
    fail(ErrorKind::unsupported,
         "{} is an adapter, and {} would merge each of its factors separately, which means "
         "nothing. Name the model to merge it into with --base",
         quote(inputs.front()->path.native()),
         recipe.merging.method == Method::slerp ? "--method slerp" : "--weights-for");
  }
  std::unordered_map<const Value*, std::vector<std::string>> names;
  for (const auto& [name, entry] : plan.weights.items)
    names[plan.values[entry].get()].push_back(name);
  std::unordered_map<ValuePtr, ValuePtr> mixed;  // Tied names keep one value.
  for (ValuePtr& value : plan.values) {
    if (!value) continue;
    ValuePtr& known = mixed[value];
    std::vector<std::string>& own = names[value.get()];
    if (own.empty()) own.push_back(value->name);
    if (!known) known = with_mixing(value, weights, recipe.merging.method, mixer.mixing_of(own));
    value = known;
  }
  std::move(mixer).finish(plan);
}

}  // namespace ckavg
