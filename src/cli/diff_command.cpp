#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/shared_options.h"
#include "commands/inspect/difference.h"

namespace ckavg::cli {
namespace {

bool has_changed(const Difference::Item& item) {
  return item.distance.largest > 0 || item.distance.not_finite > 0;
}

OrderedJson to_json(const Distance& distance, OrderedJson fields) {
  fields["relative_distance"] = distance.relative();
  fields["largest_difference"] = distance.largest;
  fields["not_finite"] = distance.not_finite;
  return fields;
}

std::string describe_difference(const Difference& difference,
                                std::span<const Difference::Item> shown, size_t changed) {
  const auto row = [](const std::string& name, const Distance& distance) {
    return std::vector<std::string>{
        name, fmt::format("{:.4g}", distance.relative()), fmt::format("{:.4g}", distance.largest),
        distance.not_finite == 0 ? "" : fmt::format("and {} not finite", distance.not_finite)};
  };
  std::vector<std::vector<std::string>> rows = {{"", "relative distance", "largest difference"},
                                                row("all floating weights", difference.overall)};
  for (const Difference::Item& item : shown) rows.push_back(row("  " + item.name, item.distance));
  std::string text = difference.tensors.empty()
                         ? "Nothing was compared: no tensor has the same name and shape in both.\n"
                         : table(rows) + fmt::format("{} of {} differ.\n", changed,
                                                     count_of(difference.tensors.size(), "tensor"));
  for (const auto& [title, names] :
       {std::pair("Only in the first", &difference.only_in_a),
        std::pair("Only in the second", &difference.only_in_b),
        std::pair("Different in shape or kind", &difference.incomparable)}) {
    if (!names->empty()) text += fmt::format("{}: {}\n", title, quote_some(*names, 5));
  }
  return text;
}

void run_diff(const Arguments& arguments, Console& console) {
  if (arguments.paths.size() != 2) fail(ErrorKind::usage, "diff takes two checkpoints");
  const int64_t top = arguments.integer("top").value_or(10);
  if (top < 0) fail(ErrorKind::usage, "--top must be 0 or more");
  const Difference difference = compare(arguments.paths[0], arguments.paths[1],
                                        arguments.all("key"), read_run_options(arguments, console));
  const int64_t changed = std::ranges::count_if(difference.tensors, has_changed);
  const auto shown =
      std::span(difference.tensors).first(static_cast<size_t>(std::min(top, changed)));
  if (!console.json) {
    console.print(describe_difference(difference, shown, static_cast<size_t>(changed)));
    return;
  }
  OrderedJson result =
      to_json(difference.overall, {{"compared", difference.tensors.size()}, {"changed", changed}});
  result["tensors"] = OrderedJson::array();
  for (const auto& item : shown) {
    result["tensors"].push_back(to_json(item.distance, {{"name", item.name}}));
  }
  result["only_in_a"] = difference.only_in_a;
  result["only_in_b"] = difference.only_in_b;
  result["incomparable"] = difference.incomparable;
  console.print_json(result);
}

}  // namespace

Command diff_command() {
  return {{.name = "diff",
           .usage = "diff A B [OPTION...]",
           .summary = "Show how far apart the weights of two checkpoints are.",
           .groups = {report_group(
               {{"top", "N", "How many of the most changed tensors to show (default: 10)"},
                {.name = "key",
                 .value = "PATH",
                 .help = "Where the weights are. Repeatable (default: detected)",
                 .repeats = true},
                {"threads", "N", "How many threads (default: one a core, up to 8)"},
                kBufferOption,
                {"no-verify", "", "Do not check the inputs' checksums"}})},
           .examples = "  ckavg diff checkpoint_last.pt average.pt\n"},
          run_diff};
}

}  // namespace ckavg::cli
