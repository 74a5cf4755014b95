#include "base/fail.h"
#include "ckavg/average.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"

namespace ckavg::cli {
namespace {

OptionGroup fairseq_group() {
  return {"fairseq's",
          {{"inputs", "PATH...", "The checkpoints, or their folder", true},
           {"num-epoch-checkpoints", "N", "The last N named checkpoint<epoch>.pt", true},
           {"num-update-checkpoints", "N", "The last N named checkpoint_<epoch>_<update>.pt", true},
           {"num-best-checkpoints", "N", "The best N, by the score that ends their names", true},
           {"checkpoint-upper-bound", "K", "Take none after this epoch or update", true}}};
}

void apply_fairseq_flags(const Arguments& arguments, Selection& selection) {
  arguments.at_most_one(
      {"num-epoch-checkpoints", "num-update-checkpoints", "num-best-checkpoints", "last", "best"});
  arguments.at_most_one({"checkpoint-upper-bound", "until"});
  if (const auto epochs = arguments.integer("num-epoch-checkpoints")) {
    selection.series = Selection::Series::fairseq_epochs;
    selection.last = epochs;
  } else if (const auto updates = arguments.integer("num-update-checkpoints")) {
    selection.series = Selection::Series::fairseq_updates;
    selection.last = updates;
  } else if (arguments.has("checkpoint-upper-bound")) {
    fail(ErrorKind::usage,
         "--checkpoint-upper-bound goes with --num-epoch-checkpoints or --num-update-checkpoints");
  } else if (const auto best = arguments.integer("num-best-checkpoints")) {
    selection.series = Selection::Series::fairseq_best;
    selection.best = best;
  }
  if (const auto bound = arguments.integer("checkpoint-upper-bound")) selection.until = bound;
}

void run(const Arguments& arguments, Console& console) {
  AverageOptions options = read_average_options(arguments, console);
  apply_fairseq_flags(arguments, options.selection);
  report(average(arguments.paths, arguments.text("output").value_or(""), options), !options.dry_run,
         console);
}

}  // namespace

Command average_command() {
  return {
      {.name = "average",
       .usage = "[average] INPUT... -o OUTPUT [OPTION...]",
       .summary = "Average checkpoints into one that the same framework loads.",
       .groups = {output_group({{"o,output", "PATH", "The file or folder to write", true}}),
                  selection_group(),
                  content_group(),
                  {"Listed inputs'",
                   {{"weights", "A,B,C", "One for each input, scaled to sum to 1"},
                    {"no-normalize", "", "Use --weights as they are"},
                    {"metadata-from", "first|last",
                     "The donor of all that is not averaged (default: first)"}}},
                  fairseq_group(),
                  run_group({{"dry-run", "", "Check and report everything, and write nothing"},
                             {"version", "", "Print the version"}})},
       .examples = "  ckavg a.pt b.pt c.pt -o average.pt\n"
                   "  ckavg runs/bert --last 5 -o average\n"
                   "  ckavg checkpoints --best 3 --drop-optimizer -o average.pt\n"
                   "  ckavg --inputs checkpoints --num-epoch-checkpoints 5 --output average.pt\n"},
      run};
}

}  // namespace ckavg::cli
