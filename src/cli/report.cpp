#include "cli/report.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "model/weight_keys.h"

namespace ckavg::cli {

void summarise(const AverageResult& result, bool written, Console& console) {
  console.show(result.diagnostics, Severity::note);
  std::vector<std::string> named = result.keys;
  const bool at_top = std::erase(named, "") > 0;
  console.note(fmt::format(
      "{} {}{} from {}:", written ? "Averaged" : "Would average",
      count_of(result.tensors.averaged, "tensor"),
      named.empty() ? "" : (at_top ? ", with those under " : " under ") + quote_some(named),
      count_of(result.inputs.size(), "checkpoint")));
  std::vector<std::vector<std::string>> rows;
  for (const AveragedInput& input : result.inputs) {
    rows.push_back({"", input.path.string(), input.step ? fmt::format("step {}", *input.step) : "",
                    fmt::format("weight {:.4g}", input.weight),
                    input.distance ? fmt::format("distance {:.2g}", *input.distance) : "",
                    rows.size() == result.donor ? "donor" : ""});
  }
  std::string lines = table(rows);
  lines.pop_back();
  console.note(lines);
  console.note(fmt::format("Kept {} from the donor and dropped {}. The output {} {}.",
                           count_of(result.tensors.kept, "tensor"), result.tensors.dropped,
                           written ? "has" : "would have", byte_count(result.output_bytes)));
  if (!result.other_keys.empty()) {
    console.note("Other weights were not averaged. To select them: " +
                 key_options(result.other_keys));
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
