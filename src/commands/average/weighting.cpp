#include "commands/average/weighting.h"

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

// One run's inputs, oldest first.
struct Series {
  std::vector<const Choice::Input*> inputs;
  std::vector<const Facts*> facts;

  [[nodiscard]] std::string name(size_t i) const { return quote(inputs[i]->path.native()); }

  [[nodiscard]] double step(size_t i) const {
    if (const std::optional<int64_t> step = inputs[i]->step) return static_cast<double>(*step);
    fail(ErrorKind::selection,
         "this weighting goes by step, and that of {} is not known. Say where it is in the names "
         "with --pattern",
         name(i));
  }
};

Shares by_position(Weighting weighting, size_t count) {
  const auto n = static_cast<double>(count);
  Shares weights(count, 1);
  for (size_t i = 0; i < count; ++i) {
    const auto j = static_cast<double>(i);
    if (weighting.kind == Kind::ramp) weights[i] = j + 1;
    // The merge that stands in for decaying the learning rate by 1 - sqrt(x) over these steps.
    if (weighting.kind == Kind::wsm) weights[i] = std::sqrt((j + 1) / n) - std::sqrt(j / n);
    if (weighting.kind == Kind::ema) weights[i] = std::pow(weighting.parameter, n - 1 - j);
  }
  return weights;
}

// The oldest input stands for the steps since the checkpoint before it. With none, that is all of
// them from the start, which is wrong for a trainer that has deleted its earlier ones.
Shares by_step(Weighting weighting, const Series& series, std::optional<int64_t> since,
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
              "were deleted, give the step of the last of those with --since",
              series.name(order.front()), first_step);
  }
  return weights;
}

Shares post_hoc(double width, const Series& series, const Shares& input_widths,
                std::span<const size_t> places) {
  std::vector<PowerProfile> profiles;
  double end = 0;
  for (size_t i = 0; i < series.inputs.size(); ++i) {
    // The widths are of the averages that were kept or, where the files do not say which each is
    // of, of the inputs as they are listed.
    const std::optional<int64_t> kept = series.facts[i]->snapshot_of;
    const size_t index = kept                       ? static_cast<size_t>(*kept)
                         : input_widths.size() == 1 ? 0
                                                    : places[i];
    const bool has_one_each =
        kept || input_widths.size() == 1 || input_widths.size() == places.size();
    if (!has_one_each || index >= input_widths.size()) {
      fail(ErrorKind::usage, "--input-widths gives {}, and does not say which {} has",
           count_of(input_widths.size(), "width"), series.name(i));
    }
    profiles.push_back({series.step(i), exponent_of(input_widths[index])});
    end = std::max(end, series.step(i));
  }
  return closest_mix(profiles, {end, exponent_of(width)});
}

// The mean up to the later one, less the mean up to the earlier, each times the steps that it is
// of.
Shares between(const Series& series) {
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

}  // namespace

void check_width(double width) {
  if (width >= 1e-4 && width <= 0.3) return;
  fail(ErrorKind::usage,
       "a profile's relative width is from 0.0001 to 0.3, and often 0.05 to 0.15, not {}", width);
}

Weighting Weighting::parse(std::string_view text) {
  static const std::map<std::string_view, Kind> kinds = {
      {"", Kind::uniform},     {"uniform", Kind::uniform},  {"ramp", Kind::ramp},
      {"wsm", Kind::wsm},      {"ema:", Kind::ema},         {"steps", Kind::steps},
      {"power:", Kind::power}, {"posthoc:", Kind::posthoc}, {"interval", Kind::interval}};
  const size_t colon = text.find(':');
  const bool has_parameter = colon != std::string_view::npos;
  const auto kind = kinds.find(has_parameter ? text.substr(0, colon + 1) : text);
  const double parameter = has_parameter ? parse_number(text.substr(colon + 1)).value_or(0) : 1;
  if (kind == kinds.end() || !(parameter > 0 && parameter <= 1)) {
    fail(ErrorKind::usage,
         "--weighting takes uniform, ramp, wsm, steps, interval, power:WIDTH, posthoc:WIDTH, or "
         "ema:DECAY with a decay above 0 and at most 1, not {}",
         quote(text));
  }
  if (has_parameter && kind->second != Kind::ema) check_width(parameter);
  return {kind->second, parameter};
}

Shares weigh(const Choice& choice, std::span<const Facts> facts, const AverageOptions& options,
             Diagnostics& found) {
  const Weighting weighting = Weighting::parse(options.weighting);
  Shares weights(choice.inputs.size(), 1);
  if (weighting.kind == Kind::uniform) return weights;

  std::map<size_t, std::vector<size_t>> runs;  // The places of each one's inputs, oldest first.
  for (const size_t i : order_by(weights.size(), [&](size_t j) { return choice.inputs[j].rank; })) {
    runs[choice.inputs[i].run].push_back(i);
  }
  for (const auto& [run, places] : runs) {
    Series series;
    for (const size_t i : places) {
      series.inputs.push_back(&choice.inputs[i]);
      series.facts.push_back(&facts[i]);
    }
    Shares own;
    if (weighting.goes_by_position()) {
      own = by_position(weighting, places.size());
    } else if (weighting.kind == Kind::posthoc) {
      own = post_hoc(weighting.parameter, series, options.input_widths, places);
    } else if (weighting.kind == Kind::interval) {
      own = between(series);
    } else {
      own = by_step(weighting, series, options.selection.since, found);
    }
    // Each of several runs weighs the same, however long it is.
    const double total = runs.size() > 1 ? std::reduce(own.begin(), own.end()) : 1;
    for (size_t i = 0; i < places.size(); ++i) weights[places[i]] = own[i] / total;
  }
  return weights;
}

}  // namespace ckavg
