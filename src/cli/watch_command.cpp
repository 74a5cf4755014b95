#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/ring.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"
#include "cli/signals.h"
#include "os/process.h"

namespace ckavg::cli {
namespace {

WatchOptions read_watch_options(const Arguments& arguments, Console& console) {
  arguments.at_most_one({"window", "last", "best", "running"});
  const char* count = arguments.has("best") ? "best" : arguments.has("last") ? "last" : "window";
  return {.ring = {.save_dir = arguments.required("save-dir"),
                   .window = arguments.has("running") ? 1 : arguments.required_integer(count),
                   .max_checkpoints_kept = arguments.integer("max-checkpoints-kept").value_or(-1),
                   .average = read_average_options(arguments, console),
                   .running = arguments.text("running").value_or(""),
                   .suffix = arguments.text("suffix").value_or("")},
          .poll_seconds = arguments.seconds("poll").value_or(2),
          .idle_exit_seconds = arguments.seconds("idle-exit"),
          .cache = read_cache_size(arguments)};
}

void run_watch(const Arguments& arguments, Console& console) {
  if (arguments.paths.size() != 1) fail(ErrorKind::usage, "watch takes one run's folder");
  WatchOptions options = read_watch_options(arguments, console);
  OrderedJson averages = OrderedJson::array();
  Diagnostics found = console.usage_warnings;
  options.on_diagnostic = [&](const Diagnostic& diagnostic) {
    console.show({diagnostic}, diagnostic.severity);
    found.add(diagnostic);
  };
  options.on_average = [&](const AverageResult& result) {
    if (!result.inputs.empty()) {
      summarise(result, true, console);
      if (console.json) averages.push_back(to_json(result));
    }
    // Of an average that a kill or an outage kept from being announced, only the path is known.
    if (!console.json) console.print_path(result.output);
    if (arguments.command.empty()) return;
    const ProcessResult done =
        run_process(with_path(arguments.command, result.output), {.should_stop = stop_requested});
    if (!done.failure.empty()) {
      const std::string message =
          fmt::format("the command {} on {}", done.failure, quote(result.output.native()));
      found.add(warn_now(Code::command_failed, message, options.ring.average.run, console));
    }
  };
  watch(arguments.paths.front(), options);
  if (!console.json) return;
  AverageResult said;
  report_in(said, found, {});
  console.print_json({{"averages", averages},
                      {"warnings", said.warnings},
                      {"diagnostics", to_json(said.diagnostics)}});
}

}  // namespace

Command watch_command() {
  return {{.name = "watch",
           .usage = "watch RUN --save-dir DIR --window N [OPTION...] [-- CMD {}]",
           .summary = "Save an average at each new checkpoint, beside a trainer.",
           .groups = {ring_group({{"idle-exit", "SECONDS",
                                   "Stop once the run has not changed for this long"},
                                  {"poll", "SECONDS", "How often to look (default: 2)"}}),
                      selection_group(), content_group(), merge_group(), output_group({}),
                      run_group({kCacheOption})},
           .examples =
               "  ckavg watch checkpoints --save-dir averages --window 5 --max-checkpoints-kept 2\n"
               "  ckavg watch checkpoints --save-dir averages --window 5 -- ./evaluate.sh {}\n",
           .takes_command = true,
           .common = {{"save-dir", "Where the averages go"},
                      {"window", "How many of the newest checkpoints to average"},
                      {"running", "Instead, keep one average of the whole run"},
                      {"max-checkpoints-kept", "How many averages to keep (default: all)"},
                      {"idle-exit", "Stop once the run has been idle for this long"},
                      {"drop-optimizer", "Leave out the optimizer's state"},
                      {"json", "Print each result as a line of JSON"}}},
          run_watch};
}

}  // namespace ckavg::cli
