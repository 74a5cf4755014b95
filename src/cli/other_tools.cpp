#include "cli/other_tools.h"

#include "base/fail.h"

namespace ckavg::cli {
namespace {

void apply_fairseq_flags(const Arguments& arguments, Selection& selection, CompatMode& mode) {
  arguments.at_most_one(
      {"num-epoch-checkpoints", "num-update-checkpoints", "num-best-checkpoints", "last", "best"});
  arguments.at_most_one({"checkpoint-upper-bound", "until"});
  if (const auto epochs = arguments.integer("num-epoch-checkpoints")) {
    mode.series = Series::fairseq_epochs;
    selection.last = epochs;
  } else if (const auto updates = arguments.integer("num-update-checkpoints")) {
    mode.series = Series::fairseq_updates;
    selection.last = updates;
  } else if (arguments.has("checkpoint-upper-bound")) {
    fail(ErrorKind::usage,
         "--checkpoint-upper-bound goes with --num-epoch-checkpoints or --num-update-checkpoints");
  } else if (const auto best = arguments.integer("num-best-checkpoints")) {
    mode.series = Series::fairseq_best;
    selection.best = best;
  }
  mode.fairseq_flags = arguments.has("inputs") || mode.series;
  if (const auto bound = arguments.integer("checkpoint-upper-bound")) selection.until = bound;
}

// OpenNMT-tf and THUMT both take a run's folder, and average the newest checkpoints, up to a count.
void apply_tensorflow_flags(const Arguments& arguments, std::vector<std::filesystem::path>& inputs,
                            AverageOptions& options, CompatMode& mode) {
  const bool thumt = arguments.has("path") || arguments.has("checkpoints");
  if (!thumt && !arguments.has("model_dir") && !arguments.has("max_count")) return;
  arguments.at_most_one({"path", "model_dir"});
  arguments.at_most_one({"checkpoints", "max_count"});
  if (!inputs.empty() || options.selection.last || options.selection.best) {
    fail(ErrorKind::usage, "--{} takes the place of inputs, --last and --best",
         thumt ? "path" : "model_dir");
  }
  inputs = {arguments.required(thumt ? "path" : "model_dir")};
  mode.series = Series::tensorflow_state;
  options.selection.last = thumt ? arguments.integer("checkpoints").value_or(5)
                                 : arguments.integer("max_count").value_or(8);
  options.selection.allow_fewer = true;
  mode.thumt_layout = thumt;
  options.accumulate_float64 = options.accumulate_float64 || thumt;
}

}  // namespace

OptionGroup fairseq_group() {
  return {"fairseq's",
          {{.name = "inputs",
            .value = "PATH...",
            .help = "The checkpoints, or their folder",
            .abbreviates = true,
            .repeats = true},
           {"num-epoch-checkpoints", "N", "The last N named checkpoint<epoch>.pt", true},
           {"num-update-checkpoints", "N", "The last N named checkpoint_<epoch>_<update>.pt", true},
           {"num-best-checkpoints", "N", "The best N, by the score that ends their names", true},
           {"checkpoint-upper-bound", "K", "Take none after this epoch or update", true}}};
}

OptionGroup opennmt_group() {
  return {"OpenNMT-tf's",
          {{"model_dir", "DIR", "The run"},
           {"output_dir", "DIR", "The folder to write"},
           {"max_count", "N", "At most this many of the newest (default: 8)"}}};
}

OptionGroup thumt_group() {
  return {"THUMT's",
          {{"path", "DIR", "The run. --output becomes a folder with average-0"},
           {"checkpoints", "N", "At most this many of the newest (default: 5)"},
           {"gpu", "I", "Ignored"}}};
}

CompatMode apply_other_tools_flags(const Arguments& arguments,
                                   std::vector<std::filesystem::path>& inputs,
                                   AverageOptions& options) {
  CompatMode mode;
  apply_fairseq_flags(arguments, options.selection, mode);
  apply_tensorflow_flags(arguments, inputs, options, mode);
  return mode;
}

}  // namespace ckavg::cli
