#include "cli/shared_options.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "cli/signals.h"

namespace ckavg::cli {
namespace {

OptionGroup group(std::string_view title, std::vector<Option> first, std::vector<Option> second) {
  std::ranges::move(second, std::back_inserter(first));
  return {title, std::move(first)};
}

uint64_t read_size(std::string_view option, const std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::optional<double> number = parse_number(text.substr(0, digits));
  const std::string unit = lowercase(text.substr(digits));
  const size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit.front()) + 1;
  const bool is_known = unit.empty() || (power > 0 && is_one_of(unit.substr(1), {"b", "ib"}));
  const double bytes = number.value_or(0) * std::pow(unit.ends_with("ib") ? 1024 : 1000, power);
  if (!is_known || bytes < 1 || bytes >= 1e18) {
    fail(ErrorKind::usage, "--{} takes a size such as 500MB or 5GB, not {}", option, quote(text));
  }
  return static_cast<uint64_t>(bytes);
}

std::optional<double> read_number(const Arguments& arguments, std::string_view option) {
  const std::optional<std::string> text = arguments.text(option);
  if (text && !parse_number(*text))
    fail(ErrorKind::usage, "--{} takes a number, not {}", option, quote(*text));
  return text ? parse_number(*text) : std::nullopt;
}

Part read_part(const std::string& text) {
  const std::vector<std::string> halves = split(text, '/');
  return {halves.size() == 2 ? parse_integer(halves[0]).value_or(-1) : -1,
          parse_integer(halves.back()).value_or(0)};
}

}  // namespace

std::vector<double> read_numbers(std::string_view option, const std::string& list) {
  std::vector<double> numbers;
  for (std::string item : split(list, ',')) {
    std::erase(item, ' ');
    const std::optional<double> number = parse_number(item);
    if (!number)
      fail(ErrorKind::usage, "--{} takes numbers and commas, not {}", option, quote(list));
    numbers.push_back(*number);
  }
  return numbers;
}

OptionGroup selection_group() {
  return {"Selection",
          {{"last", "N", "The newest N checkpoints of a run"},
           {"best", "N", "The best N, by a metric that the run recorded"},
           {"metric", "NAME", "The metric for --best and --until best (default: the run's own)"},
           {"metrics-from", "PATH",
            "A log, a folder of logs or a table of scores (default: the run's own)"},
           {"maximize", "", "Higher is better"},
           {"minimize", "", "Lower is better"},
           {"since", "STEP", "Take none before this step. Alone, it takes all from there"},
           {"until", "STEP|best", "Take none after this step, or after the best checkpoint"},
           {"min-gap", "STEPS", "Keep the chosen checkpoints at least this far apart"},
           {"pattern", "REGEX", "Your own naming scheme. Its one group is the step"},
           {"allow-fewer", "", "Go on if the run has fewer than N"},
           {"per-run", "", "Each input is a run, and the selection applies within each"}}};
}

OptionGroup content_group() {
  return {
      "Content",
      {{.name = "weighting",
        .value = "NAME",
        .help =
            "uniform (default); ramp, ema:DECAY or wsm, oldest input first; steps, power:WIDTH, "
            "posthoc:WIDTH or interval, by step",
        .suggestions = "uniform|ramp|wsm|steps|interval"},
       {"input-widths", "A,B", "For posthoc: the widths of the averages that the inputs are"},
       {.name = "key",
        .value = "PATH",
        .help = "Where the weights are, as in extra_state.ema. Repeatable (default: detected)",
        .repeats = true},
       {.name = "include",
        .value = "REGEX",
        .help = "Average only the tensors whose names match. Repeatable",
        .repeats = true},
       {.name = "exclude",
        .value = "REGEX",
        .help = "Keep the donor's values for these tensors. Repeatable",
        .repeats = true},
       {"align", "",
        "Match a base with its fine-tune, across prefixes, old names, heads and vocabularies"},
       {.name = "rename",
        .value = "REGEX=TEXT",
        .help = "Rewrite the names in the inputs other than the donor. Repeatable",
        .repeats = true},
       {"lora", "factors|exact",
        "Average LoRA's factors (default), or give the mean of the updates at a higher rank"},
       {"missing", "donor|mean",
        "With --align, a tensor that some inputs lack is the donor's (default) or the others' "
        "mean"},
       {"integers", "mean|keep",
        "Average integer tensors, or keep the donor's (default: mean, but keep for TensorFlow, "
        "Keras and "
        "NumPy)"},
       {"accumulate", "float64", "Sum in float64"}}};
}

OptionGroup merge_group(std::vector<Option> own) {
  return group(
      "Merge",
      {{"base", "MODEL",
        "The inputs are adapters or fine-tunes of this model. Write the whole model"},
       {.name = "method",
        .value = "NAME",
        .help =
            "mean (default), slerp, or with --base: model-stock, ties, dare-linear or dare-ties",
        .suggestions = "mean|slerp|model-stock|ties|dare-linear|dare-ties"},
       {"density", "X", "The share of each change that TIES and DARE keep (default: 1)"},
       {"scale", "X", "Multiply the merged change (default: 1)"},
       kSeedOption},
      std::move(own));
}

OptionGroup output_group(std::vector<Option> own) {
  return group(
      "Output", std::move(own),
      {{.name = "dtype",
        .value = "NAME",
        .help = "Cast the averaged floating tensors, as in float32 or bfloat16",
        .suggestions = "float64|float32|float16|bfloat16"},
       {"drop-optimizer", "", "Leave out the optimizer's state"},
       {"for-inference", "",
        "Write only what serving needs: the weights, the config and the tokenizer"},
       {.name = "format",
        .value = "NAME",
        .help =
            "same (default), or the weights alone as safetensors, state-dict, torch or libtorch",
        .suggestions = "same|safetensors|state-dict|torch|libtorch"},
       {"max-shard-size", "SIZE", "For a folder that becomes safetensors (default: 5GB)"},
       {"overwrite", "", "Replace a folder that ckavg did not write, or that has changed since"}});
}

OptionGroup ring_group(std::vector<Option> own) {
  return group(
      "Ring",
      {{"save-dir", "DIR", "Where the averages and the ring's state go"},
       {"window", "N", "How many of the newest checkpoints to average"},
       {"running", "mean|DECAY", "In place of a window, keep one average of the whole run"},
       {"max-checkpoints-kept", "K", "How many averages to keep (default: -1, for all)"},
       {"suffix", "TEXT", "End the averages' names in this, such as .ckpt"}},
      std::move(own));
}

OptionGroup run_group(std::vector<Option> own) {
  return report_group(group("", std::move(own),
                            {{"q,quiet", "", "Print only the result, warnings and errors"},
                             {"threads", "N", "How many threads (default: one a core, up to 8)"},
                             kBufferOption,
                             {"no-fsync", "", "Do not wait for the output to reach the disk"},
                             {"no-verify", "", "Do not check the inputs' checksums"},
                             kStrictOption,
                             kAllowOption})
                          .options);
}

OptionGroup report_group(std::vector<Option> own) {
  return group("Run", std::move(own),
               {{"json", "", "Print the result, or the error, as JSON"},
                {"h,help", "", "Print this help. -h prints only the common options"}});
}

Selection read_selection(const Arguments& arguments) {
  arguments.at_most_one({"maximize", "minimize"});
  Selection selection{.last = arguments.integer("last"),
                      .best = arguments.integer("best"),
                      .metric = arguments.text("metric").value_or(""),
                      .until_best = arguments.text("until") == "best",
                      .min_gap = arguments.integer("min-gap").value_or(0),
                      .pattern = arguments.text("pattern").value_or(""),
                      .allow_fewer = arguments.has("allow-fewer"),
                      .since = arguments.integer("since"),
                      .per_run = arguments.has("per-run"),
                      .metrics_from = arguments.text("metrics-from").value_or("")};
  if (!selection.until_best) selection.until = arguments.integer("until");
  if (arguments.has("maximize")) selection.direction = Direction::maximize;
  if (arguments.has("minimize")) selection.direction = Direction::minimize;
  return selection;
}

std::optional<uint64_t> read_cache_size(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("cache");
  if (!text) return std::nullopt;
  return *text == "0" ? 0 : read_size("cache", *text);
}

RunOptions read_run_options(const Arguments& arguments, Console& console) {
  const std::optional<int64_t> threads = arguments.integer("threads");
  if (threads && (*threads < 1 || *threads > 1024)) {
    fail(ErrorKind::usage, "--threads takes 1 to 1024, not {}", *threads);
  }
  const std::optional<std::string> buffer = arguments.text("buffer");
  return {.threads = static_cast<unsigned>(threads.value_or(0)),
          .verify = !arguments.has("no-verify"),
          .fsync = !arguments.has("no-fsync"),
          .progress = [&console](uint64_t done, uint64_t total) { console.progress(done, total); },
          .should_stop = stop_requested,
          .strict = arguments.has("strict"),
          .allow = arguments.all("allow"),
          .buffer = buffer ? read_size("buffer", *buffer) : RunOptions::kDefaultBuffer};
}

AverageOptions read_average_options(const Arguments& arguments, Console& console) {
  AverageOptions options{
      .selection = read_selection(arguments),
      .normalize = !arguments.has("no-normalize"),
      .weighting = arguments.text("weighting").value_or(""),
      .keys = arguments.all("key"),
      .include = arguments.all("include"),
      .exclude = arguments.all("exclude"),
      .metadata_from = arguments.choice<Donor>("metadata-from", {"first", "last"}),
      .integers = arguments.choice<Integers>("integers", {"mean", "keep"}),
      .accumulate_float64 = arguments.choice<int>("accumulate", {"float64"}).has_value(),
      .dtype = arguments.text("dtype").value_or(""),
      .drop_optimizer = arguments.has("drop-optimizer"),
      .format = arguments
                    .choice<OutputFormat>(
                        "format", {"same", "torch", "libtorch", "safetensors", "state-dict"})
                    .value_or(OutputFormat::same),
      .overwrite = arguments.has("overwrite"),
      .dry_run = arguments.has("dry-run"),
      .run = read_run_options(arguments, console),
      .align = arguments.has("align"),
      .renames = arguments.all("rename"),
      .lora = arguments.choice<Lora>("lora", {"factors", "exact"}).value_or(Lora::factors),
      .base = arguments.text("base").value_or(""),
      .method = arguments
                    .choice<Method>("method", {"mean", "slerp", "model-stock", "ties",
                                               "dare-linear", "dare-ties"})
                    .value_or(Method::mean),
      .density = read_number(arguments, "density"),
      .scale = read_number(arguments, "scale"),
      .seed = arguments.integer("seed"),
      .weights_for = arguments.all("weights-for"),
      .missing = arguments.choice<Missing>("missing", {"donor", "mean"}).value_or(Missing::donor),
      .for_inference = arguments.has("for-inference")};
  if (arguments.has("base") && options.base.empty())
    fail(ErrorKind::usage, "--base takes a model, and was given nothing");
  if (const auto part = arguments.text("part")) options.part = read_part(*part);
  if (const auto weights = arguments.text("weights"))
    options.weights = read_numbers("weights", *weights);
  if (const auto widths = arguments.text("input-widths"))
    options.input_widths = read_numbers("input-widths", *widths);
  if (const auto size = arguments.text("max-shard-size"))
    options.max_shard_size = read_size("max-shard-size", *size);
  return options;
}

}  // namespace ckavg::cli
