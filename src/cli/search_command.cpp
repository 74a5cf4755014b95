#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/search.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/score_plot.h"
#include "cli/scorers.h"
#include "cli/shared_options.h"
#include "formats/open.h"
#include "store/files.h"

namespace ckavg::cli {
namespace {

namespace fs = std::filesystem;

std::string shell_line(std::vector<std::string> words) {
  std::ranges::transform(words, words.begin(), shell_word);
  return join(words, " ");
}

// Relative paths in a command mean other files in another folder, so the folder is part of it.
std::string scorer_name(const Arguments& arguments) {
  if (arguments.has("scorer-name") || arguments.has("ask")) {
    return arguments.text("scorer-name").value_or("");
  }
  return fmt::format("{} # in {}, read by {}", shell_line(arguments.command),
                     working_folder().value_or("").native(),
                     arguments.text("score-regex").value_or("its last number"));
}

SearchOptions read_options(const Arguments& arguments, const fs::path& output, Console& console) {
  SearchOptions options{
      .strategy =
          arguments.choice<Strategy>("strategy", {"window", "greedy"}).value_or(Strategy::window),
      .max_evals = arguments.integer("max-evals"),
      .scores_file = arguments.text("scores").value_or(
          (output.has_filename() ? output : output.parent_path()).parent_path() /
          "ckavg-scores.json"),
      .scorer_name = scorer_name(arguments),
      .average = read_average_options(arguments, console)};
  // The flags are about the scorer's numbers, and not about the run's own metric.
  const std::optional<Direction> direction =
      std::exchange(options.average.selection.direction, std::nullopt);
  if (!direction) {
    fail(ErrorKind::usage, "is a higher or a lower score better? Add --maximize or --minimize");
  }
  options.direction = *direction;
  return options;
}

std::string table_row(const Trial& trial, Strategy strategy) {
  std::string inputs = base_name(trial.inputs.front());
  if (trial.inputs.size() > 1) {
    inputs = strategy == Strategy::window
                 ? fmt::format("{} back to {}", inputs, base_name(trial.inputs.back()))
                 : "the soup and " + base_name(trial.inputs.back());
  }
  return fmt::format("{:>5}  {:<12}  {}{}", trial.inputs.size(),
                     trial.score.value ? fmt::format("{:.6g}", *trial.score.value) : "failed",
                     printable(inputs), trial.cached ? "  (stored)" : "");
}

std::vector<std::string> reproducing_command(const SearchResult& result,
                                             const Arguments& arguments) {
  std::vector<std::string> words = {"ckavg", "average"};
  for (const AveragedInput& input : result.average.inputs) {
    words.push_back((input.path.native().starts_with('-') ? "./" : "") + input.path.native());
  }
  words.push_back("--output=" + result.average.output.native());
  std::vector<std::string> weights;
  for (const double weight : result.weights) weights.push_back(fmt::format("{}", weight));
  if (!weights.empty()) words.push_back("--weights=" + join(weights, ","));
  for (const OptionGroup& group : {content_group(), output_group({})}) {
    for (const Option& option : group.options) {
      // It goes by age, and the list is not in that order.
      if (option.name == "weighting") continue;
      for (const std::string& value : arguments.all(option.name)) {
        words.push_back(
            fmt::format("--{}{}", option.name, option.value.empty() ? "" : '=' + value));
      }
    }
  }
  return words;
}

void report_search(const SearchResult& result, const Diagnostics& failures,
                   const Arguments& arguments, Console& console) {
  const Trial& winner = result.trials[result.winner];
  const Trial& baseline = result.trials.front();
  const double score = winner.score.value.value_or(0);
  const double gain = std::abs(score - baseline.score.value.value_or(score));
  const std::vector<std::string> command = reproducing_command(result, arguments);
  console.note("");
  summarise(result.average, true, console);
  console.note(baseline.score.value
                   ? fmt::format("It scores {:.6g}, against {:.6g} for {} alone: a gain of {:.4g}.",
                                 score, *baseline.score.value,
                                 quote(base_name(baseline.inputs.front())), gain)
                   : fmt::format("It scores {:.6g}. The single checkpoint got no score.", score));
  console.note("To make it again: " + shell_line(command));
  if (!console.json) {
    console.print_path(result.average.output);
    return;
  }
  AverageResult average = result.average;
  report_in(average, failures, {});
  OrderedJson json = to_json(average);
  json.update({{"score", score},
               {"baseline", or_null(baseline.score.value)},
               {"gain", baseline.score.value ? OrderedJson(gain) : OrderedJson()},
               {"command", command},
               {"winner", result.winner}});
  for (const Trial& trial : result.trials) {
    json["trials"].push_back(
        {{"inputs", std::vector<std::string>(trial.inputs.begin(), trial.inputs.end())},
         {"score", or_null(trial.score.value)},
         {"cached", trial.cached},
         {"failure", trial.score.value ? OrderedJson() : OrderedJson(trial.score.failure)}});
  }
  console.print_json(json);
}

void run(const Arguments& arguments, Console& console) {
  const fs::path output = arguments.required("output");
  const std::optional<std::string> plot = arguments.text("plot");
  if (plot &&
      (is_folder(*plot) || looks_like_checkpoint(*plot) || resolved(*plot) == resolved(output))) {
    fail(ErrorKind::usage, "--plot would replace {}. Name an SVG file", quote(*plot));
  }
  if (arguments.has("ask") && !arguments.command.empty()) {
    fail(ErrorKind::usage, "give either --ask or a scorer");
  }
  SearchOptions options = read_options(arguments, output, console);
  const Scorer scorer =
      arguments.has("ask")
          ? asking_scorer(console)
          : command_scorer(arguments.command, arguments.text("score-regex").value_or(""),
                           arguments.seconds("timeout"));
  bool first = true;
  Diagnostics failures;
  options.on_trial = [&](const Trial& trial) {
    if (std::exchange(first, false)) console.note(" size  score         checkpoints");
    console.note(table_row(trial, options.strategy));
    if (!trial.score.value) {
      failures.add(
          warn_now(Code::command_failed, trial.score.failure, options.average.run, console));
    }
  };
  const SearchResult result = search(arguments.paths, output, scorer, options);
  if (plot) replace_small_file(*plot, score_plot(result, options), options.average.run.fsync);
  report_search(result, failures, arguments, console);
}

}  // namespace

Command search_command() {
  return {
      {.name = "search",
       .usage = "search RUN -o OUTPUT --maximize|--minimize [OPTION...] -- CMD {}",
       .summary = "Find the average that scores best under a command of yours.",
       .groups = {{"Search",
                   {{"strategy", "window|greedy", "Which candidates to try (default: window)"},
                    {"max-evals", "N", "Try at most this many"},
                    {"score-regex", "REGEX",
                     "Its one group is the score, in either stream (default: the last number on "
                     "the last line of standard output)"},
                    {"timeout", "SECONDS", "End a scorer that runs for longer"},
                    {"scores", "FILE",
                     "Where scores are kept (default: ckavg-scores.json beside the output). Empty "
                     "for nowhere"},
                    {"scorer-name", "TEXT",
                     "Keep the scores under this name, and not under the command"},
                    {"ask", "",
                     "In place of CMD, print each candidate as JSON and read its score from "
                     "standard input"},
                    {"plot", "FILE.svg", "Draw the scores"}}},
                  output_group({{"o,output", "PATH", "Where the best candidate goes"}}),
                  selection_group(),
                  content_group(),
                  run_group({})},
       .examples =
           "  ckavg search runs/bert -o best --maximize -- python evaluate.py {}\n"
           "  ckavg search checkpoints -o best.pt --minimize --score-regex '\\| loss (\\S+)' \\\n"
           "      -- fairseq-validate data-bin --task translation --batch-size 64 --path {}\n",
       .takes_command = true},
      run};
}

}  // namespace ckavg::cli
