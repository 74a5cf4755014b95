#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/other_tools.h"
#include "cli/report.h"
#include "cli/shared_options.h"
#include "recipe/weighting.h"
#include "select/selection.h"

namespace ckavg::cli {
namespace {

// Applies --inputs-from: the inputs, the donor and the weights become those of an earlier result.
void follow_plan(const std::string& file, AverageOptions& options, Console& console) {
  const Json fields = read_json_object(file);
  const AverageResult plan = in_file(file, [&] { return result_from_json(fields); });
  options.fixed_inputs = plan.inputs;
  const bool is_donor_last = plan.donor > 0 && plan.donor + 1 == plan.inputs.size();
  if (is_donor_last && !options.metadata_from && !selects(options.selection))
    options.metadata_from = Donor::last;
  const bool is_by_position =
      !options.weighting.empty() && Weighting::parse(options.weighting).goes_by_position();
  if (!options.weights.empty() || is_by_position) return;

  // If inputs were struck from a plan, the weights that are left are scaled to sum to 1 again.
  options.normalize = options.normalize && at_path(fields, "normalized") == true;
  if (options.weighting.empty()) {
    // The weights of these two rules mean something only with the way in which the rule sums.
    if (plan.weighting == "interval") options.weighting = plan.weighting;
    if (plan.weighting.starts_with("posthoc")) options.accumulate_float64 = true;
  } else if (!plan.weighting.empty() && plan.weighting != options.weighting) {
    Diagnostics found;
    found.add(Code::no_effect,
              "--weighting {} has no effect with --inputs-from, whose plan already has the weights "
              "of {}. Give it to the command that makes the plan",
              options.weighting, quote(plan.weighting));
    warn_of_usage(found, options.run, console);
    options.weighting = plan.weighting == "interval" ? plan.weighting : "";
    options.input_widths.clear();
  }
}

// Prints the list of tensors as a line of JSON, and then each piece after a line with its size.
class PrintingSink final : public WeightSink {
 public:
  explicit PrintingSink(Console& console) : console_(console) {}

  void begin(const std::vector<WeightInfo>& tensors) override {
    OrderedJson list = OrderedJson::array();
    for (const auto& [name, dtype, shape, bytes, tied_to] : tensors) {
      list.push_back({{"name", name},
                      {"dtype", dtype},
                      {"shape", shape},
                      {"bytes", bytes},
                      {"tied_to", tied_to ? OrderedJson(tensors[*tied_to].name) : OrderedJson()}});
    }
    console_.print_json({{"weights", list}});
  }

  void write(size_t /*tensor*/, uint64_t /*offset*/, std::string_view bytes) override {
    console_.print_json({{"size", bytes.size()}});
    console_.print(bytes);
    if (console_.lost_output()) fail(ErrorKind::io, "cannot write the weights to standard output");
  }

 private:
  Console& console_;
};

void run_average(const Arguments& arguments, Console& console) {
  AverageOptions options = read_average_options(arguments, console);
  std::vector<std::filesystem::path> inputs = arguments.paths;
  const CompatMode mode = apply_other_tools_flags(arguments, inputs, options);
  if (const auto file = arguments.text("inputs-from")) follow_plan(*file, options, console);
  arguments.at_most_one({"output", "output_dir", "send-weights"});
  if (arguments.has("send-weights")) {
    if (!console.json) fail(ErrorKind::usage, "--send-weights needs --json");
    options.run.progress = nullptr;  // The sink prints from other threads.
    PrintingSink sink(console);
    report(read_weights(inputs, sink, options, mode), true, console);
    return;
  }
  const std::string output = arguments.text("output").value_or(
      arguments.text("output_dir").value_or(mode.thumt_layout ? "average" : ""));

  report_average(average(inputs, output, options, mode), options.part, options.dry_run, console);
}

}  // namespace

Command average_command() {
  return {
      {.name = "average",
       .usage = "[average] INPUT... -o OUTPUT [OPTION...]",
       .summary = "Average checkpoints into one that the same framework loads.",
       .groups =
           {output_group({{"o,output", "PATH", "The file or folder to write", true}}),
            selection_group(),
            content_group(),
            merge_group({{.name = "weights-for",
                          .value = "REGEX=A,B",
                          .help = "Other weights for the tensors whose names match. Repeatable",
                          .repeats = true}}),
            {"Listed inputs'",
             {{"weights", "A,B,C", "One for each input, scaled to sum to 1"},
              {"no-normalize", "", "Use --weights as they are"},
              {"metadata-from", "first|last",
               "The donor: the input that supplies all that is not averaged (default: first)"}}},
            run_group({kPartOption,
                       {"inputs-from", "FILE",
                        "Take the inputs and their weights from an earlier --json result"},
                       kDryRunOption,
                       {"send-weights", "", "With --json, print the weights and write no file"},
                       {"version", "", "Print the version"}}),
            fairseq_group(),
            opennmt_group(),
            thumt_group()},
       .examples = "  ckavg a.pt b.pt c.pt -o average.pt\n"
                   "  ckavg runs/bert --last 5 -o average\n"
                   "  ckavg checkpoints --best 3 --drop-optimizer -o average.pt\n"
                   "  ckavg runs/lora --last 5 --base hf://org/model -o merged\n"
                   "  ckavg --inputs checkpoints --num-epoch-checkpoints 5 --output average.pt\n",
       .common = {{"output", "The file or folder to write"},
                  {"last", "Take the newest N checkpoints of a run"},
                  {"best", "Take the best N, by a metric that the run recorded"},
                  {"metric", "The metric for --best (default: the run's own)"},
                  {"weights", "One weight for each listed checkpoint"},
                  {"key", "Where the weights are (default: detected)"},
                  {"base", "Merge LoRA adapters or fine-tunes into this model"},
                  {"dtype", "Cast the weights, as in float32 or bfloat16"},
                  {"drop-optimizer", "Leave out the optimizer's state"},
                  {"for-inference", "Write only what serving needs"},
                  {"dry-run", "Show what would be averaged, and write nothing"},
                  {"json", "Print the result, or the error, as JSON"}}},
      run_average};
}

}  // namespace ckavg::cli
