#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/shared_options.h"
#include "compat/imitation.h"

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

void apply_fairseq_flags(const Arguments& arguments, Selection& selection, Imitation& imitation) {
  arguments.at_most_one(
      {"num-epoch-checkpoints", "num-update-checkpoints", "num-best-checkpoints", "last", "best"});
  arguments.at_most_one({"checkpoint-upper-bound", "until"});
  if (const auto epochs = arguments.integer("num-epoch-checkpoints")) {
    imitation.series = Series::fairseq_epochs;
    selection.last = epochs;
  } else if (const auto updates = arguments.integer("num-update-checkpoints")) {
    imitation.series = Series::fairseq_updates;
    selection.last = updates;
  } else if (arguments.has("checkpoint-upper-bound")) {
    fail(ErrorKind::usage,
         "--checkpoint-upper-bound goes with --num-epoch-checkpoints or --num-update-checkpoints");
  } else if (const auto best = arguments.integer("num-best-checkpoints")) {
    imitation.series = Series::fairseq_best;
    selection.best = best;
  }
  if (const auto bound = arguments.integer("checkpoint-upper-bound")) selection.until = bound;
}

// Both tools name a run's folder, and take the newest that there are, up to a count.
void apply_tensorflow_flags(const Arguments& arguments, std::vector<std::filesystem::path>& inputs,
                            AverageOptions& options, Imitation& imitation) {
  const bool thumt = arguments.has("path") || arguments.has("checkpoints");
  if (!thumt && !arguments.has("model_dir") && !arguments.has("max_count")) return;
  arguments.at_most_one({"path", "model_dir"});
  arguments.at_most_one({"checkpoints", "max_count"});
  if (!inputs.empty() || options.selection.last || options.selection.best) {
    fail(ErrorKind::usage, "--{} takes the place of inputs, --last and --best",
         thumt ? "path" : "model_dir");
  }
  inputs = {arguments.required(thumt ? "path" : "model_dir")};
  imitation.series = Series::tensorflow_state;
  options.selection.last = thumt ? arguments.integer("checkpoints").value_or(5)
                                 : arguments.integer("max_count").value_or(8);
  options.selection.allow_fewer = true;
  imitation.thumt_layout = thumt;
  options.accumulate_float64 = options.accumulate_float64 || thumt;
}

Part read_part(const std::string& text) {
  const std::vector<std::string> halves = split(text, '/');
  return {halves.size() == 2 ? parse_integer(halves[0]).value_or(-1) : -1,
          parse_integer(halves.back()).value_or(0)};
}

void run(const Arguments& arguments, Console& console) {
  AverageOptions options = read_average_options(arguments, console);
  std::vector<std::filesystem::path> inputs = arguments.paths;
  Imitation imitation;
  apply_fairseq_flags(arguments, options.selection, imitation);
  apply_tensorflow_flags(arguments, inputs, options, imitation);
  if (const auto part = arguments.text("part")) options.part = read_part(*part);
  if (const auto file = arguments.text("inputs-from")) {
    options.fixed_inputs =
        in_file(*file, [&] { return result_from_json(read_json_object(*file)).inputs; });
  }
  arguments.at_most_one({"output", "output_dir"});
  const std::string output = arguments.text("output").value_or(
      arguments.text("output_dir").value_or(imitation.thumt_layout ? "average" : ""));

  const AverageResult result = average(inputs, output, options, imitation);
  if (!options.part || options.dry_run) {
    report(result, !options.dry_run, console);
    return;
  }
  console.show(result.diagnostics, Severity::note);
  console.show(result.diagnostics, Severity::warning);
  console.note(fmt::format("Part {} has {}. When all {} are written, run: ckavg commit -o {}",
                           options.part->index, byte_count(result.output_bytes),
                           options.part->count, shell_word(output)));
  print_result(result, console);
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
                  {"OpenNMT-tf's",
                   {{"model_dir", "DIR", "The run"},
                    {"output_dir", "DIR", "The folder to write"},
                    {"max_count", "N", "At most this many of the newest (default: 8)"}}},
                  {"THUMT's",
                   {{"path", "DIR", "The run. --output becomes a folder with average-0"},
                    {"checkpoints", "N", "At most this many of the newest (default: 5)"},
                    {"gpu", "I", "Ignored"}}},
                  run_group(
                      {{"part", "I/N", "Write share I, from 0, of a folder, for commit to publish"},
                       {"inputs-from", "FILE",
                        "Take the inputs from an earlier --json result, and do not select again"},
                       {"dry-run", "", "Check and report everything, and write nothing"},
                       {"version", "", "Print the version"}})},
       .examples = "  ckavg a.pt b.pt c.pt -o average.pt\n"
                   "  ckavg runs/bert --last 5 -o average\n"
                   "  ckavg checkpoints --best 3 --drop-optimizer -o average.pt\n"
                   "  ckavg --inputs checkpoints --num-epoch-checkpoints 5 --output average.pt\n"},
      run};
}

}  // namespace ckavg::cli
