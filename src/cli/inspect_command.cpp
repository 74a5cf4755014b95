#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"
#include "commands/inspect/description.h"
#include "select/selection.h"

namespace ckavg::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string cell(const OrderedJson& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return fmt::format("{:.6g}", value.get<double>());
  return value.is_null() ? "" : to_text(value);
}

std::string pairs(const OrderedJson& metrics) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : metrics.items()) parts.push_back(name + ' ' + cell(value));
  return join(parts, ", ");
}

std::string names(const OrderedJson& list) {
  return quote_some(list.get<std::vector<std::string>>(), 8);
}

std::string show_run(const OrderedJson& run, Console& console) {
  for (const OrderedJson& note : run["notes"]) console.note("note: " + cell(note));
  for (const OrderedJson& item : run["diagnostics"]) {
    if (item["severity"] != "warning") continue;
    console.show({{.code = item["code"], .message = item["message"]}}, Severity::warning);
  }
  Rows rows = {{"checkpoint", "step", "epoch", "metrics"}};
  for (const OrderedJson& item : run["checkpoints"]) {
    rows.push_back({cell(item["path"]), cell(item["step"]), cell(item["epoch"]),
                    item["problem"].is_null() ? pairs(item["metrics"]) : cell(item["problem"])});
  }
  Rows averages = {{"average", "epoch", "offset", "score", "status"}};
  for (const OrderedJson& item : run["averages"]) {
    averages.push_back({cell(item["path"]), cell(item["epoch"]), cell(item["offset"]),
                        cell(item["score"]), cell(item["status"])});
  }
  if (averages.size() == 1) return rows.size() == 1 ? "no checkpoints\n" : table(rows);
  return (rows.size() == 1 ? "" : table(rows) + '\n') + table(averages);
}

std::string show_checkpoint(const OrderedJson& checkpoint, bool all) {
  const auto bytes = [&](const char* role) {
    return byte_count(checkpoint["bytes"][role].get<uint64_t>());
  };
  const bool at_top = checkpoint["keys"] == OrderedJson::array({""});
  Rows facts = {{"format", cell(checkpoint["format"])},
                {"framework", cell(checkpoint["framework"])},
                {"step", cell(checkpoint["step"])},
                {"epoch", cell(checkpoint["epoch"])},
                {checkpoint["record"].is_null() ? "metrics" : "donor's metrics",
                 pairs(checkpoint["metrics"])},
                {"weights under", at_top ? "the top level" : names(checkpoint["keys"])},
                {"other weights", names(checkpoint["other_keys"])},
                {"size", fmt::format("{} of weights, {} of optimizer, {} of other tensors",
                                     bytes("weights"), bytes("optimizer"), bytes("other"))}};
  for (const OrderedJson& tie : checkpoint["ties"]) facts.push_back({"tied", names(tie)});
  const Json record = checkpoint["record"];
  facts.push_back({"written by ckavg", text_at(record, "ckavg").value_or("")});
  for (const Json& input : at_path(record, "inputs")) {
    const std::string step = cell(at_path(input, "step"));
    facts.push_back({"  from", fmt::format("{}{}, weight {}", cell(at_path(input, "name")),
                                           step.empty() ? "" : ", step " + step,
                                           cell(at_path(input, "weight")))});
  }
  std::erase_if(facts, [](const auto& row) { return row[1].empty(); });

  Rows tensors = {{"tensor", "dtype", "shape"}};
  for (const OrderedJson& tensor : checkpoint["tensors"]) {
    if (!all && tensor["role"] == "optimizer") continue;
    tensors.push_back({cell(tensor["name"]), cell(tensor["dtype"]), cell(tensor["shape"])});
  }
  const size_t hidden = checkpoint["tensors"].size() + 1 - tensors.size();
  return table(facts) + '\n' + table_of_sets(checkpoint["sets"]) + '\n' + table(tensors) +
         (hidden == 0 ? "" : fmt::format("and {} of the optimizer, which --all shows\n", hidden));
}

void run_inspect(const Arguments& arguments, Console& console) {
  if (arguments.paths.size() != 1) fail(ErrorKind::usage, "inspect takes one checkpoint or run");
  const Selection selection = read_selection(arguments);
  check_selection({.pattern = selection.pattern});
  const OrderedJson description = describe(arguments.paths.front(), selection);
  if (console.json) {
    console.print_json(description);
  } else {
    console.print(description["format"] == "run"
                      ? show_run(description, console)
                      : show_checkpoint(description, arguments.has("all")));
  }
}

}  // namespace

Command inspect_command() {
  return {
      {.name = "inspect",
       .usage = "inspect PATH [OPTION...]",
       .summary = "Show a checkpoint's contents, or a run's checkpoints.",
       .groups = {report_group(
           {{"all", "", "List the optimizer's tensors too"},
            {"pattern", "REGEX", "A run's own naming scheme. Its one group is the step"},
            {"metrics-from", "PATH", "A log, a folder of logs or a table with a run's scores"}})},
       .examples = "  ckavg inspect average.pt\n"
                   "  ckavg inspect runs/bert\n"},
      run_inspect};
}

}  // namespace ckavg::cli
