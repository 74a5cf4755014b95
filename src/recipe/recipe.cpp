// The functions here unpack structs with structured bindings on purpose. A new field then breaks
// the build until the field has been resolved, declared in combinations.cpp, and considered for the
// digest.

#include "recipe/recipe.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "engine/kernels.h"
#include "model/arithmetic.h"
#include "select/selection.h"
#include "store/files.h"

namespace ckavg {
namespace {

Recipe parse_options(const AverageOptions& options) {
  const auto& [selection, fixed_inputs, weights, normalize, weighting, keys, include, exclude,
               metadata_from, integers, accumulate_float64, dtype, drop_optimizer, format,
               max_shard_size, overwrite, part, dry_run, run, align, renames, lora, input_widths,
               base, method, density, scale, seed, weights_for, missing, for_inference] = options;
  Recipe recipe{.inputs = {selection, fixed_inputs, metadata_from},
                .weighing = {weights, Weighting::parse(weighting), input_widths, normalize,
                             accumulate_float64},
                .tensors = {.keys = keys,
                            .include = std::vector<Pattern>(include.begin(), include.end()),
                            .exclude = std::vector<Pattern>(exclude.begin(), exclude.end()),
                            .align = align,
                            .integers = integers,
                            .lora = lora,
                            .missing = missing},
                .merging = {base, method, density, scale, seed},
                .output = {.format = format,
                           .drop_optimizer = drop_optimizer || for_inference,
                           .for_inference = for_inference},
                .execution = {run, overwrite, dry_run, part}};
  for (const std::string& rule : renames) recipe.tensors.renames.push_back(Rename::parse(rule));
  for (const std::string& rule : weights_for)
    recipe.merging.weights_for.push_back(WeightsFor::parse(rule));
  if (!dtype.empty()) recipe.output.cast = {parse_floating_dtype(dtype), dtype};
  if (max_shard_size != AverageOptions::kDefaultShardSize) {
    recipe.output.max_shard_size = max_shard_size;
  }
  return recipe;
}

// Lists the options that are set, under the names that combinations.cpp has for them.
OptionNames given_options(const Recipe& recipe) {
  const auto& [selection, fixed, donor] = recipe.inputs;
  const auto& [last, best, metric, direction, until, until_best, min_gap, pattern, allow_fewer,
               since, per_run, metrics_from] = selection;
  const auto& [listed, rule, input_widths, normalize, sum_in_float64] = recipe.weighing;
  const auto& [keys, include, exclude, align, renames, integers, lora, missing, leaves_ema,
               accumulates, imitates_tool] = recipe.tensors;
  const auto& [format, cast, drop_optimizer, max_shard_size, for_inference] = recipe.output;
  const auto& [base, method, density, scale, seed, weights_for, script, allows_one_input] =
      recipe.merging;
  const auto& [run, overwrite, dry_run, part] = recipe.execution;
  const std::initializer_list<std::pair<std::string_view, bool>> options = {
      {"a selection", selects(selection)},
      {"--best", best.has_value()},
      {"--until best", until_best},
      {"--metrics-from", !metrics_from.empty()},
      {"--min-gap", min_gap > 0},
      {"--per-run", per_run},
      {"--inputs-from", !fixed.empty()},
      {"--metadata-from", donor.has_value()},
      {"--weights", !listed.empty()},
      {"--weighting", !rule.text.empty()},
      {"--weighting posthoc", rule.kind == Weighting::Kind::posthoc},
      {"--weighting interval", rule.kind == Weighting::Kind::interval},
      {"--input-widths", !input_widths.empty()},
      {"--no-normalize", !normalize},
      {"--accumulate", sum_in_float64},
      {"--key", !keys.empty()},
      {"--include", !include.empty()},
      {"--exclude", !exclude.empty()},
      {"--align", align},
      {"--rename", !renames.empty()},
      {"--integers", integers.has_value()},
      {"--lora exact", lora == Lora::exact},
      {"--missing mean", missing == Missing::mean},
      {"--base", !base.empty()},
      {"--method slerp", method == Method::slerp},
      {"--method model-stock", method == Method::model_stock},
      {"--method ties", method == Method::ties},
      {"--method dare-linear", method == Method::dare_linear},
      {"--method dare-ties", method == Method::dare_ties},
      {"--density", density.has_value()},
      {"--scale", scale.has_value()},
      {"--seed", seed.has_value()},
      {"--weights-for", !weights_for.empty()},
      {"--for-inference", for_inference},
      {"--format", format != OutputFormat::same},
      {"--dtype", cast.has_value()},
      {"a --dtype of 16 bits or fewer", cast && size_of(cast->dtype) < 4},
      {"--drop-optimizer", drop_optimizer},
      {"--max-shard-size", max_shard_size.has_value()},
      {"--overwrite", overwrite},
      {"--dry-run", dry_run},
      {"--part", part.has_value()}};
  OptionNames given;
  for (const auto& [name, is_given] : options) {
    if (is_given) given.push_back(name);
  }
  return given;
}

// Checks the values that parsing has not checked.
void check_values(const Recipe& recipe) {
  check_selection(recipe.inputs.selection);
  const Recipe::Weighing& weighing = recipe.weighing;
  if (!weighing.listed.empty()) Arithmetic::weighted(weighing.listed, weighing.normalize);
  const Recipe::Merging& merging = recipe.merging;
  for (const WeightsFor& rule : merging.weights_for)
    Arithmetic::weighted(rule.weights, weighing.normalize);
  if (const double density = merging.density.value_or(1); !(density >= 0 && density <= 1)) {
    fail(ErrorKind::usage, "--density takes a number from 0 to 1, not {}", density);
  }
  if (const double scale = merging.scale.value_or(1); !(std::abs(scale) <= 1e6)) {
    fail(ErrorKind::usage, "--scale takes a number from -1e6 to 1e6, not {}", scale);
  }
  std::ranges::for_each(weighing.input_widths, check_width);
  const std::optional<Part>& part = recipe.execution.part;
  if (part && (part->index < 0 || part->index >= part->count || part->count > 100'000)) {
    fail(ErrorKind::usage, "--part takes I/N, with I from 0 to N - 1");
  }
  const RunOptions& run = recipe.execution.run;
  if (run.threads > 1024) fail(ErrorKind::usage, "--threads takes at most 1024");
  std::ranges::for_each(run.allow, check_code);
  chosen_kernels();  // Throws if $CKAVG_KERNEL is wrong.
}

}  // namespace

Rename Rename::parse(const std::string& rule) {
  const size_t equals = rule.rfind('=');
  if (equals == std::string::npos || equals == 0) {
    fail(ErrorKind::usage, "--rename takes REGEX=TEXT, as in '^net\\.=model.', not {}",
         quote(rule));
  }
  return {Pattern(rule.substr(0, equals)), rule.substr(equals + 1)};
}

WeightsFor WeightsFor::parse(const std::string& rule) {
  const size_t equals = rule.rfind('=');
  bool is_sound = equals != std::string::npos && equals > 0;
  std::vector<double> weights;
  for (const std::string& item : split(is_sound ? rule.substr(equals + 1) : "", ',')) {
    const std::optional<double> weight = parse_number(trimmed(item));
    is_sound = is_sound && weight;
    weights.push_back(weight.value_or(0));
  }
  if (!is_sound || weights.empty()) {
    fail(ErrorKind::usage, "--weights-for takes REGEX=A,B, as in 'self_attn=1,3', not {}",
         quote(rule));
  }
  return {Pattern(rule.substr(0, equals)), std::move(weights)};
}

// Some fields are left out because the digest's users record their effects directly: the inputs and
// the weights themselves, the sets that were averaged (`leaves_ema`, `imitates_tool`), the kind of
// a running average (`accumulates`), the output's files (`max_shard_size`), and the base's
// contents.
std::string Recipe::digest(const std::filesystem::path& output_path) const {
  const auto& [listed, rule, input_widths, normalize, sum_in_float64] = weighing;
  const auto& [keys, include, exclude, align, renames, integers, lora, missing, leaves_ema,
               accumulates, imitates_tool] = tensors;
  const auto& [format, cast, drop_optimizer, max_shard_size, for_inference] = output;
  const auto& [base, method, density, scale, seed, weights_for, script, allows_one_input] = merging;
  std::string text =
      fmt::format("{} {} {} {} {} {} {} /", rule.text, integers ? static_cast<int>(*integers) : -1,
                  sum_in_float64, cast ? cast->text : "", drop_optimizer, static_cast<int>(format),
                  output_path.extension() == ".safetensors");
  for (const std::string& key : keys) text += ' ' + shell_word(key);
  for (const auto* patterns : {&include, &exclude}) {
    text += " /";
    for (const Pattern& pattern : *patterns) text += ' ' + shell_word(pattern.expression());
  }
  // Any further option adds its text only when it is set, so that stored digests stay valid.
  if (align) text += " align";
  if (lora == Lora::exact) text += " exact";
  for (const Rename& rename : renames) {
    text += " rename " + shell_word(rename.pattern.expression() + '=' + rename.replacement);
  }
  if (missing == Missing::mean) text += " missing";
  if (for_inference) text += " inference";
  if (!base.empty() || !merging.is_one_sum()) {
    text += fmt::format(" merge {} {} {} {} {} {}", shell_word(base.empty() ? "" : base_name(base)),
                        name_of(method), density.value_or(1), scale.value_or(1), seed.value_or(0),
                        normalize);
  }
  if (script) text += " script " + script->digest;
  for (const auto& [pattern, weights] : weights_for) {
    text += " for " + shell_word(pattern.expression());
    for (const double weight : weights) text += fmt::format(" {}", weight);
  }
  return text;
}

Recipe resolve(const AverageOptions& options, const OptionNames& context) {
  Recipe recipe = parse_options(options);
  OptionNames given = given_options(recipe);
  given.insert(given.end(), context.begin(), context.end());
  recipe.warnings = check_combinations(given);
  check_values(recipe);
  recipe.merging.allows_one_input = std::ranges::any_of(
      context, [](std::string_view name) { return is_one_of(name, {"a ring", "a search"}); });
  return recipe;
}

}  // namespace ckavg
