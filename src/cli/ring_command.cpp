#include <nlohmann/json.hpp>

#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/ring.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"
#include "commands/average/result.h"
#include "commands/ring/ranking.h"

namespace ckavg::cli {
namespace {

bool means_epochs_end(std::string_view offset) { return is_one_of(offset, {"None", "end"}); }

std::optional<int64_t> read_offset(const Arguments& arguments) {
  return means_epochs_end(arguments.required("offset")) ? std::nullopt
                                                        : arguments.integer("offset");
}

std::optional<ResumePoint> read_resume_point(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("resumed-from");
  if (!text) return std::nullopt;
  if (text == "start") return ResumePoint{.is_restart = true};
  const std::vector<std::string> parts = split(*text, ',');
  const std::optional<int64_t> epoch = parse_integer(parts.front());
  const std::optional<int64_t> offset = parse_integer(parts.back());
  if (parts.size() != 2 || !epoch || !(offset || means_epochs_end(parts.back()))) {
    fail(ErrorKind::usage,
         "--resumed-from takes start, or an epoch and an offset as in 3,500, not {}", quote(*text));
  }
  return ResumePoint{.epoch = *epoch, .offset = offset};
}

void run_scoring(const Arguments& arguments, Console& console) {
  if (!arguments.paths.empty())
    fail(ErrorKind::usage,
         "--score is for an average that is saved already, so name no checkpoint");
  const std::string text = arguments.required("score");
  const std::optional<double> score = parse_number(text);
  if (text != "None" && !(score && std::isfinite(*score)))
    fail(ErrorKind::usage, "--score takes a finite number or None, not {}", quote(text));
  const std::optional<Direction> direction = read_selection(arguments).direction;
  if (arguments.has("keep-best") && !direction)
    fail(ErrorKind::usage, "--keep-best needs --maximize or --minimize");
  const int64_t newest = arguments.integer("max-checkpoints-kept").value_or(0);
  const RunOptions run = read_run_options(arguments, console);
  const Diagnostics found =
      record_score({.save_dir = arguments.required("save-dir"),
                    .position = {arguments.required_integer("epoch"),
                                 read_offset(arguments).value_or(Position::kEnd)},
                    .score = score,
                    .direction = direction.value_or(Direction::maximize),
                    .keep_best = newest < 0 ? std::nullopt : arguments.integer("keep-best"),
                    .keep_newest = newest},
                   run);
  const std::vector<Diagnostic> judged = found.allowing(run.allow);
  console.show(judged, Severity::warning);
  if (console.json) console.print_json({{"diagnostics", to_json(judged)}});
}

void run_ring(const Arguments& arguments, Console& console) {
  if (arguments.has("score")) {
    run_scoring(arguments, console);
    return;
  }
  if (arguments.has("keep-best")) fail(ErrorKind::usage, "--keep-best needs --score");
  arguments.at_most_one({"window", "running"});
  const RingOptions options{
      .save_dir = arguments.required("save-dir"),
      .window = arguments.has("running") ? 1 : arguments.required_integer("window"),
      .max_checkpoints_kept = arguments.integer("max-checkpoints-kept").value_or(-1),
      .prune_inputs = arguments.has("prune-inputs"),
      .average = read_average_options(arguments, console),
      .running = arguments.text("running").value_or(""),
      .suffix = arguments.text("suffix").value_or(""),
      .resumed_from = read_resume_point(arguments)};
  const std::optional<int64_t> offset = read_offset(arguments);
  report(ring(arguments.paths, arguments.required_integer("epoch"), offset, options), true,
         console);
}

}  // namespace

Command ring_command() {
  return {
      {.name = "ring",
       .usage = "ring CHECKPOINT... --save-dir DIR --window N --epoch E --offset O [OPTION...]",
       .summary = "Save one periodic average, called by a training loop.",
       .groups = {ring_group({{"epoch", "E", "The epoch, for the average's name and its order"},
                              {"offset", "O", "The batch within the epoch, or None at its end"},
                              {"prune-inputs", "",
                               "Delete checkpoints beyond both the window and the kept count"},
                              {"resumed-from", "E,O",
                               "At a training's first call: the epoch and offset that it resumed "
                               "from, or start"},
                              {"score", "X",
                               "In place of averaging, record the score of the average at E and O"},
                              {"keep-best", "K",
                               "With --score, delete the averages that are not among the best K"}}),
                  selection_group(), content_group(), merge_group(), output_group({}),
                  run_group({})},
       .examples =
           "  ckavg ring checkpoint3_500.pt --save-dir out --window 5 --epoch 3 --offset 500\n",
       .common = {{"save-dir", "Where the averages and the ring's state go"},
                  {"window", "How many of the newest checkpoints to average"},
                  {"running", "Instead, keep one average of the whole run"},
                  {"epoch", "The epoch, for the average's name and order"},
                  {"offset", "The batch in the epoch, or None at its end"},
                  {"max-checkpoints-kept", "How many averages to keep (default: all)"},
                  {"prune-inputs", "Delete old checkpoints too"},
                  {"drop-optimizer", "Leave out the optimizer's state"},
                  {"json", "Print the result, or the error, as JSON"}}},
      run_ring};
}

}  // namespace ckavg::cli
