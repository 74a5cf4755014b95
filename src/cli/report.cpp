#include "cli/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text.h"
#include "model/mixing.h"

namespace ckavg::cli {
namespace {

std::string describe_merge(const AverageResult& result) {
  return (result.base.empty() ? "" : " into " + quote(result.base.native())) +
         fmt::format(", by the method {}", name_of(result.method));
}

// Says what the averaged tensors are, as in "12 model tensors and 12 master copies in the
// optimizer".
std::string describe_averaged(const AverageResult& result) {
  constexpr size_t kMostNamed = 3;
  std::vector<TensorSet> weights;
  uint64_t masters = 0;
  for (const TensorSet& set : result.sets) {
    if (set.role == "optimizer") masters += set.averaged;
    if (set.role != "optimizer" && set.averaged > 0) weights.push_back(set);
  }
  std::vector<std::string> parts;
  if (weights.size() <= 1 || weights.size() > kMostNamed) {
    parts.push_back(count_of(result.tensors.averaged - masters, "model tensor"));
    if (weights.size() == 1 && !weights[0].key.empty())
      parts[0] += " under " + quote(weights[0].key);
    if (weights.size() > 1) parts[0] += fmt::format(" in {} sets", weights.size());
  } else {
    for (const TensorSet& set : weights) {
      parts.push_back(set.key.empty()
                          ? count_of(set.averaged, "model tensor")
                          : count_of(set.averaged, "tensor") + " under " + quote(set.key));
    }
  }
  if (masters > 0) parts.push_back(count_of(masters, "master weight") + " in the optimizer");
  const std::string last = parts.back();
  parts.pop_back();
  return parts.empty() ? last : join(parts, ", ") + " and " + last;
}

std::string table_of_mixes(const std::vector<TensorMix>& mixes) {
  const auto list = [](const std::vector<double>& numbers) {
    return fmt::format("{:.4g}", fmt::join(numbers, ", "));
  };
  std::vector<std::vector<std::string>> rows = {
      {"weights", "densities", "scale", "normalize", "tensors"}};
  for (const auto& [names, weights, densities, scale, normalize] : mixes) {
    rows.push_back({list(weights), list(densities), list({scale}), normalize ? "yes" : "no",
                    quote_some(names, 2)});
  }
  std::string lines = table(rows);
  lines.pop_back();
  return lines;
}

}  // namespace

std::string table_of_sets(const OrderedJson& sets) {
  constexpr size_t kMostShown = 30;
  std::vector<std::vector<std::string>> rows = {{"set", "role", "tensors", "reason"}};
  for (const OrderedJson& set : sets) {
    if (rows.size() > kMostShown) break;
    const auto key = set["key"].get<std::string>();
    rows.push_back(
        {key.empty() ? "(top level)" : key, set["role"], to_text(set["tensors"]), set["reason"]});
  }
  if (sets.size() <= kMostShown) return table(rows);
  return table(rows) + fmt::format("and {} more, which --json shows\n", sets.size() - kMostShown);
}

void summarise(const AverageResult& result, bool written, Console& console) {
  console.show(result.diagnostics, Severity::note);
  const bool is_merge = !result.base.empty() || result.method != Method::mean;
  console.note(fmt::format(
      "{} {}{}: {}.",
      is_merge ? (written ? "Merged" : "Would merge") : (written ? "Averaged" : "Would average"),
      count_of(result.inputs.size(), "checkpoint"), is_merge ? describe_merge(result) : "",
      describe_averaged(result)));
  std::vector<std::vector<std::string>> rows;
  for (const AveragedInput& input : result.inputs) {
    rows.push_back({"", input.path.string(), input.step ? fmt::format("step {}", *input.step) : "",
                    fmt::format("weight {:.4g}", input.weight),
                    input.distance ? fmt::format("distance {:.2g}", *input.distance) : "",
                    rows.size() == result.donor && result.base.empty() ? "donor" : ""});
  }
  std::string lines = table(rows);
  lines.pop_back();
  console.note(lines);
  console.note(fmt::format(
      "{} {} unchanged from the {}{}. The output {} {}.", written ? "Copied" : "Would copy",
      count_of(result.tensors.kept, "other tensor"), result.base.empty() ? "donor" : "base",
      result.tensors.dropped == 0 ? "" : fmt::format(", leaving out {}", result.tensors.dropped),
      written ? "has" : "would have", byte_count(result.output_bytes)));
  for (const InputScore& score : result.scores) {
    console.note(fmt::format("{} has {} {:.6g}, from {}.", quote(score.path.native()),
                             quote(score.metric), score.value, score.source));
  }
  if (!written && !result.mixes.empty()) console.note(table_of_mixes(result.mixes));
  // A real run shows only the sets of weights that it leaves unaveraged.
  std::vector<TensorSet> shown;
  std::ranges::copy_if(result.sets, std::back_inserter(shown), [&](const TensorSet& set) {
    return !written || (set.role == "weights" && set.averaged == 0);
  });
  if (!shown.empty()) {
    lines = table_of_sets(to_json(shown));
    lines.pop_back();
    console.note(lines);
  }
  console.show(result.diagnostics, Severity::warning);
}

Diagnostic warn_now(Code code, const std::string& message, const RunOptions& options,
                    Console& console) {
  Diagnostics found;
  found.add(code, "{}", message);
  const std::vector<Diagnostic> judged = found.allowing(options.allow);
  if (options.strict) refuse_warnings(judged);
  console.show(judged, judged.front().severity);
  return judged.front();
}

void report_average(const AverageResult& result, const std::optional<Part>& part, bool is_dry_run,
                    Console& console) {
  if (!part || is_dry_run) {
    report(result, !is_dry_run, console);
    return;
  }
  console.show(result.diagnostics, Severity::note);
  console.show(result.diagnostics, Severity::warning);
  console.note(fmt::format("Part {} has {}. When all {} are written, run: ckavg commit -o {}",
                           part->index, byte_count(result.output_bytes), part->count,
                           shell_word(result.output.native())));
  print_result(result, console);
}

void warn_of_usage(const Diagnostics& found, const RunOptions& options, Console& console) {
  const std::vector<Diagnostic> judged = found.allowing(options.allow);
  if (options.strict) refuse_warnings(judged);
  for (const Diagnostic& diagnostic : judged) {
    console.show({diagnostic}, diagnostic.severity);
    console.usage_warnings.add(diagnostic);
  }
}

void report(const AverageResult& result, bool written, Console& console) {
  summarise(result, written, console);
  print_result(result, console);
}

void print_result(const AverageResult& result, Console& console) {
  if (console.json) {
    AverageResult whole = result;
    report_in(whole, console.usage_warnings, {});
    console.print_json(to_json(whole));
  } else {
    console.print_path(result.output);
  }
}

}  // namespace ckavg::cli
