#include "recipe/combinations.h"

#include <algorithm>
#include <stdexcept>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

// A declaration with no rules claims that the option works with every other, and the differential
// test in tests/differential checks that claim. A rule is written under only one of its two
// options.
//
// Whether a pair works can also depend on the inputs: --dtype does not apply to a TensorFlow
// bundle, for example. The format or the planner refuses those cases, also by name. The options of
// a selection are checked against each other in select/selection.cpp.
std::span<const OptionDeclaration> option_declarations() {
  using enum CombinationRule::Kind;
  static const OptionNames repeating = {"a ring", "a search"};
  static const OptionNames subtracting = {"--weighting posthoc", "--weighting interval"};
  static const std::vector<OptionDeclaration> declarations = {
      // The commands that make many averages, and the flags of other tools.
      {"a ring", {}},
      {"a search", {}},
      {"THUMT's flags", {}},

      // Choosing the inputs.
      {"a selection", {}},
      {"--best", {}},
      {"--until best", {}},
      {"--metrics-from", {}},
      {"--min-gap", {}},
      {"--per-run", {{refuses, {"a ring"}, "Give each run a ring of its own"}}},
      {"--inputs-from", {{refuses, repeating, ""}}},
      {"--metadata-from",
       {{refuses,
         {"a selection"},
         "It is for listed inputs. A selection's donor is its newest or its best"},
        {refuses, repeating, ""},
        {ignored_by, {"--base"}, "The base is the donor"}}},

      // Weighing the inputs.
      {"--weights",
       {{refuses, {"--weighting"}, "Give only one of them"},
        {refuses,
         {"a selection", "a ring", "a search"},
         "It is for listed inputs, so use --weighting"}}},
      {"--weighting", {}},
      {"--weighting posthoc", {{refuses, repeating, ""}, {needs, {"--input-widths"}, ""}}},
      {"--weighting interval",
       {{refuses, repeating, ""},
        {refuses,
         {"--best", "--until best", "--min-gap", "--per-run"},
         "It chooses by --last, --since and --until alone"}}},
      {"--input-widths", {{needs, {"--weighting posthoc"}, ""}}},
      {"--no-normalize",
       {{needs, {"--weights", "--weights-for", "--weighting posthoc", "--inputs-from"}, ""}}},
      {"--accumulate", {}},

      // Choosing and matching the tensors.
      {"--key", {}},
      {"--include", {}},
      {"--exclude", {}},
      {"--align", {}},
      {"--rename", {}},
      {"--integers", {}},
      {"--lora exact", {}},
      {"--missing mean",
       {{needs, {"--align"}, ""},
        {refuses, {"--base"}, "An input's change is zero where it lacks a tensor"},
        {refuses, {"--method slerp", "--weights-for"}, ""},
        {refuses, subtracting, ""}}},

      // Merging.
      {"--base",
       {{refuses, subtracting, ""},
        {refuses, {"--accumulate"}, "A merge is computed in float32"},
        {refuses, {"--lora exact"}, "A merge into the base is exact already"},
        {refuses, {"--running"}, "Keep the running average of the inputs, and merge that"},
        {refuses, {"THUMT's flags"}, ""}}},
      {"--method slerp",
       {{refuses, subtracting, ""},
        {refuses, {"--accumulate", "--lora exact", "--running", "THUMT's flags"}, ""},
        {refuses, {"--no-normalize"}, "Its weights only place the result between the two inputs"}}},
      {"--method model-stock",
       {{needs, {"--base"}, ""},
        {refuses,
         {"--weights", "--weights-for", "--weighting", "--strategy mix"},
         "Model Stock finds its own weights"}}},
      {"--method ties", {{needs, {"--base"}, ""}}},
      {"--method dare-linear", {{needs, {"--base"}, ""}}},
      {"--method dare-ties", {{needs, {"--base"}, ""}}},
      {"--density", {{needs, {"--method ties", "--method dare-linear", "--method dare-ties"}, ""}}},
      {"--seed", {{needs, {"--method dare-linear", "--method dare-ties"}, ""}}},
      {"--scale", {{needs, {"--base"}, ""}}},
      {"--weights-for",
       {{refuses, {"a selection", "a ring", "a search"}, "It is for listed inputs"},
        {refuses, subtracting, ""},
        {refuses,
         {"--lora exact"},
         "To give adapters' modules different weights, merge them with --base"}}},

      // The output.
      {"--format", {{refuses, {"THUMT's flags"}, ""}}},
      {"--dtype", {}},
      {"a --dtype of 16 bits or fewer", {}},
      {"--drop-optimizer", {}},
      {"--for-inference", {}},
      {"--max-shard-size", {}},
      {"--overwrite", {}},
      {"--dry-run", {{refuses, repeating, ""}}},
      {"--part", {{refuses, repeating, ""}}},

      // A ring's own options.
      {"--window", {}},
      {"--running",
       {{refuses,
         {"--window", "--weighting", "--best", "--until best", "--min-gap"},
         "A running average takes in every checkpoint, with weights of its own"},
        {refuses, {"--lora exact"}, "The rank would grow at every step"},
        {refuses,
         {"a --dtype of 16 bits or fewer"},
         "Small updates would round away, so a running average needs float32 or float64"}}},

      // A search's own options.
      {"--strategy mix", {{refuses, {"--weighting"}, "The search itself finds the weights"}}},
      {"--ask", {}},
      {"--send-weights", {{refuses, {"--dry-run", "--part"}, ""}}},
      {"--keep-optimizer",
       {{ignored_by,
         {"--for-inference", "--drop-optimizer", "--format", "--base", "--send-weights"},
         "The candidates have no optimizer to keep"}}},
      {"--score-regex", {{ignored_by, {"--ask"}, "Each answer is read as one number"}}},
      {"--score-key", {{ignored_by, {"--ask"}, "Each answer is read as one number"}}},
      {"--timeout", {{ignored_by, {"--ask"}, "There is no command to end"}}},
  };
  return declarations;
}

Diagnostics check_combinations(const OptionNames& given) {
  using enum CombinationRule::Kind;
  const std::span<const OptionDeclaration> declarations = option_declarations();
  Diagnostics warnings;
  for (const std::string_view name : given) {
    const auto declaration = std::ranges::find(declarations, name, &OptionDeclaration::name);
    if (declaration == declarations.end()) {
      throw std::logic_error(fmt::format("{} does not declare what it combines with", name));
    }
    for (const auto& [kind, others, explanation] : declaration->rules) {
      const auto other = std::ranges::find_first_of(others, given);
      const std::string ending = explanation.empty() ? "" : fmt::format(". {}", explanation);
      if (other == others.end()) {
        if (kind != needs) continue;
        fail(ErrorKind::usage, "{} goes with {}{}", name,
             join({others.begin(), others.end()}, " or "), ending);
      }
      if (kind == refuses) fail(ErrorKind::usage, "{} does not go with {}{}", name, *other, ending);
      if (kind == ignored_by) {
        warnings.add(Code::no_effect, "{} has no effect with {}{}", name, *other, ending);
      }
    }
  }
  return warnings;
}

}  // namespace ckavg
