#include "commands/average/weighing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "commands/average/power_profile.h"

namespace ckavg {
namespace {

using Kind = Weighting::Kind;
using Shares = std::vector<double>;

// The inputs that come from one run, oldest first.
struct RunInputs {
  std::vector<const Choice::Input*> inputs;
  std::vector<const Facts*> facts;

  [[nodiscard]] std::string name(size_t i) const { return quote(inputs[i]->path.native()); }

  [[nodiscard]] double step(size_t i) const {
    if (const std::optional<int64_t> step = inputs[i]->step) return static_cast<double>(*step);
    fail(ErrorKind::selection,
         "this weighting goes by step, and the step of {} is not known. Say where it is in the "
         "names with --pattern",
         name(i));
  }
};

Shares by_position(const Weighting& weighting, size_t count) {
  const auto n = static_cast<double>(count);
  Shares weights(count, 1);
  for (size_t i = 0; i < count; ++i) {
    const auto j = static_cast<double>(i);
    if (weighting.kind == Kind::ramp) weights[i] = j + 1;
    // These weights imitate decaying the learning rate by 1 - sqrt(x) over the inputs' steps.
    if (weighting.kind == Kind::wsm) weights[i] = std::sqrt((j + 1) / n) - std::sqrt(j / n);
    if (weighting.kind == Kind::ema) weights[i] = std::pow(weighting.parameter, n - 1 - j);
  }
  return weights;
}

// Weights each input by the interval of steps since the checkpoint before it. If the checkpoint
// before the oldest input is unknown, that interval starts at `since` or else at step 0. Step 0 is
// wrong if the trainer has deleted earlier checkpoints.
Shares by_step(const Weighting& weighting, const RunInputs& series, std::optional<int64_t> since,
               Diagnostics& found) {
  const std::vector<size_t> order =
      order_by(series.inputs.size(), [&](size_t i) { return series.step(i); });
  const Choice::Input& oldest = *series.inputs[order.front()];
  const bool starts_at_since = since && since < oldest.step;
  const bool knows_start = oldest.step_before || starts_at_since;
  const int64_t start = oldest.step_before.value_or(starts_at_since ? *since : 0);
  const double end = series.step(order.back());
  const double power = weighting.kind == Kind::power ? exponent_of(weighting.parameter) + 1 : 1;

  Shares weights(order.size(), 1);
  if (order.size() == 1) return weights;
  auto before = static_cast<double>(start);
  double longest_gap = 0;
  for (const size_t i : order) {
    const double step = series.step(i);
    if (step < before || (step == before && i != order.front())) {
      fail(
          ErrorKind::selection,
          "this weighting goes by step, and {} is not the only input at step {}. For several runs, "
          "add --per-run",
          series.name(i), step);
    }
    weights[i] =
        power == 1 ? step - before : std::pow(step / end, power) - std::pow(before / end, power);
    if (i != order.front()) longest_gap = std::max(longest_gap, step - before);
    before = step;
  }
  const double first_step = series.step(order.front());
  if (!knows_start && first_step > 3 * longest_gap &&
      weights[order.front()] == std::ranges::max(weights)) {
    found.add(Code::long_first_step,
              "{} weighs the most, as it stands for all {} steps before it. If earlier checkpoints "
              "were deleted, give the step of the last deleted one with --since",
              series.name(order.front()), first_step);
  }
  return weights;
}

Shares post_hoc(double width, const RunInputs& series, const Shares& input_widths,
                std::span<const size_t> places) {
  std::vector<PowerProfile> profiles;
  double end = 0;
  for (size_t i = 0; i < series.inputs.size(); ++i) {
    // --input-widths has one width for each average that training kept. If the files do not say
    // which average they are snapshots of, the option has one width for each listed input, or one
    // for all.
    const std::optional<int64_t> kept = series.facts[i]->snapshot_of;
    const size_t index = kept                       ? static_cast<size_t>(*kept)
                         : input_widths.size() == 1 ? 0
                                                    : places[i];
    const bool has_one_each =
        kept || input_widths.size() == 1 || input_widths.size() == places.size();
    if (!has_one_each || index >= input_widths.size()) {
      fail(ErrorKind::usage, "--input-widths gives {}, and does not say which width {} has",
           count_of(input_widths.size(), "width"), series.name(i));
    }
    profiles.push_back({series.step(i), exponent_of(input_widths[index])});
    end = std::max(end, series.step(i));
  }
  return closest_mix(profiles, {end, exponent_of(width)});
}

// Returns the weights for --weighting interval. Each of two checkpoints holds the mean of all the
// steps so far. The sum over the steps between the two is the later mean times its count of steps,
// minus the earlier mean times its count.
Shares between(const RunInputs& series) {
  if (series.inputs.size() != 2) {
    fail(ErrorKind::usage,
         "--weighting interval takes a run and --last K, or the two checkpoints at its ends");
  }
  Shares weights;
  for (size_t i = 0; i < 2; ++i) {
    const std::optional<int64_t> steps = series.facts[i]->steps_in_mean;
    if (!steps) {
      fail(ErrorKind::unsupported,
           "{} holds no running mean with its period, which --weighting interval needs",
           series.name(i));
    }
    weights.push_back(static_cast<double>(*steps));
  }
  if (weights[0] == weights[1]) {
    fail(ErrorKind::selection, "the running mean took no sample between {} and {}", series.name(0),
         series.name(1));
  }
  *std::ranges::min_element(weights) *= -1;
  return weights;
}

// Returns the weights of one run's inputs, oldest first. `places` holds the indexes of those inputs
// among all the inputs.
Shares weigh_run(const OpenInputs& inputs, std::span<const size_t> places, const Recipe& recipe,
                 Diagnostics& found) {
  const Weighting& rule = recipe.weighing.rule;
  if (rule.goes_by_position()) return by_position(rule, places.size());
  RunInputs series;
  for (const size_t i : places) {
    series.inputs.push_back(&inputs.choice.inputs[i]);
    series.facts.push_back(&inputs.facts[i]);
  }
  if (rule.kind == Kind::posthoc) {
    return post_hoc(rule.parameter, series, recipe.weighing.input_widths, places);
  }
  if (rule.kind == Kind::interval) return between(series);
  return by_step(rule, series, recipe.inputs.selection.since, found);
}

// Returns a common multiple of the runs' lengths. If each run's weights sum to this number, uniform
// weights are whole numbers, so integer tensors get their exact mean.
double common_multiple(const std::map<size_t, std::vector<size_t>>& runs) {
  constexpr size_t kLargest = 1'000'000'000;
  size_t multiple = 1;
  for (const auto& [run, places] : runs) {
    if (multiple < kLargest) multiple = std::lcm(multiple, places.size());
  }
  return static_cast<double>(multiple);
}

Shares by_rule(const OpenInputs& inputs, const Recipe& recipe, Diagnostics& found) {
  const std::vector<Choice::Input>& chosen = inputs.choice.inputs;
  std::map<size_t, std::vector<size_t>> runs;  // The indexes of each run's inputs, oldest first.
  for (const size_t i : order_by(chosen.size(), [&](size_t j) { return chosen[j].rank; })) {
    runs[chosen[i].run].push_back(i);
  }
  Shares weights(chosen.size());
  for (const auto& [run, places] : runs) {
    const Shares own = weigh_run(inputs, places, recipe, found);
    // With several runs, each run gets the same total weight, however many inputs it has.
    const double total = runs.size() > 1 ? std::reduce(own.begin(), own.end()) : 1;
    for (size_t i = 0; i < places.size(); ++i) {
      double& weight = weights[places[i]];
      if (!recipe.weighing.normalize && recipe.weighing.rule.subtracts()) {
        weight = own[i] / static_cast<double>(runs.size());
      } else if (runs.size() > 1 && recipe.weighing.rule.kind == Kind::uniform) {
        weight = common_multiple(runs) / total;
      } else {
        weight = own[i] / total;
      }
    }
  }
  return weights;
}

// Returns whether to reuse the weights stored in the plan (the earlier result that --inputs-from
// names). Weighting by step needs the preceding checkpoint's step, which a plan lacks, so the
// stored weights are reused. A weighting by position is computed again, unless it applies within
// runs and the plan does not say which run each input is from.
bool reuses_fixed_weights(const Recipe& recipe) {
  const Weighting& rule = recipe.weighing.rule;
  const std::vector<AveragedInput>& fixed = recipe.inputs.fixed;
  const auto has_weight = [](const AveragedInput& input) { return input.weight != 0; };
  if (std::ranges::none_of(fixed, has_weight)) return false;
  const bool lacks_runs = recipe.inputs.selection.per_run && !fixed.front().run;
  return rule.text.empty() || !rule.goes_by_position() || lacks_runs;
}

// Returns whether the plan's weights are its unscaled weights divided by their total, as they are
// unless the plan was edited. Using the unscaled weights then reproduces integer tensors exactly.
// For example, the values 3 and 0 with weights 1 and 2 average to exactly 1. With weights 0.333...
// and 0.666... they average to 0.999..., which is truncated to 0.
bool has_unscaled_weights(const std::vector<AveragedInput>& fixed) {
  double total = 0;
  for (const AveragedInput& input : fixed) total += input.unscaled_weight;
  return total != 0 && std::ranges::all_of(fixed, [&](const AveragedInput& input) {
           return input.weight == input.unscaled_weight / total;
         });
}

}  // namespace

InputWeights weigh_inputs(const OpenInputs& inputs, const Recipe& recipe) {
  const Recipe::Weighing& weighing = recipe.weighing;
  InputWeights weights{.unscaled = weighing.listed, .origin = "listed"};
  bool normalize = weighing.normalize;
  if (weighing.listed.empty() && reuses_fixed_weights(recipe)) {
    const bool is_unscaled = normalize && has_unscaled_weights(recipe.inputs.fixed);
    for (const AveragedInput& input : recipe.inputs.fixed) {
      weights.unscaled.push_back(is_unscaled ? input.unscaled_weight : input.weight);
    }
    // Scaling weights that already sum to 1 could change their last bits.
    const double total = std::reduce(weights.unscaled.begin(), weights.unscaled.end());
    normalize = is_unscaled || (normalize && std::abs(total - 1) >= 1e-12);
  } else if (weighing.listed.empty()) {
    weights.unscaled = by_rule(inputs, recipe, weights.diagnostics);
    weights.origin = "uniform";
    // --no-normalize may have been meant for --weights-for alone.
    normalize = normalize || !weighing.rule.subtracts();
  }
  if (!weighing.rule.text.empty()) weights.origin = weighing.rule.text;
  // With --inputs-from too, --no-normalize may be meant for --weights-for alone.
  const bool is_for_rules =
      weighing.listed.empty() && !recipe.merging.weights_for.empty() &&
      std::abs(std::reduce(weights.unscaled.begin(), weights.unscaled.end()) - 1) < 1e-12;
  weights.normalize = normalize || weighing.normalize || is_for_rules;
  Arithmetic arithmetic = Arithmetic::weighted(weights.unscaled, normalize);
  arithmetic.sum_in_float64 = weighing.sum_in_float64 || weighing.rule.subtracts();
  weights.arithmetic = std::make_shared<Arithmetic>(std::move(arithmetic));
  return weights;
}

}  // namespace ckavg
