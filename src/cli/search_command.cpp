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
#include "recipe/combinations.h"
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
  const std::string by_key = arguments.has("score-key")
                                 ? "the field " + arguments.required("score-key")
                                 : "its last number";
  return fmt::format("{} # in {}, read by {}", shell_line(arguments.command),
                     working_folder().value_or("").native(),
                     arguments.text("score-regex").value_or(by_key));
}

SearchOptions read_search_options(const Arguments& arguments, const fs::path& output,
                                  Console& console) {
  SearchOptions options{
      .strategy = arguments.choice<Strategy>("strategy", {"window", "greedy", "mix"})
                      .value_or(Strategy::window),
      .max_evals = arguments.integer("max-evals"),
      .scores_file = arguments.text("scores").value_or(
          (output.has_filename() ? output : output.parent_path()).parent_path() /
          "ckavg-scores.json"),
      .scorer_name = scorer_name(arguments),
      .average = read_average_options(arguments, console),
      .jobs = arguments.integer("jobs").value_or(1),
      .keep_optimizer = arguments.has("keep-optimizer"),
      .cache = read_cache_size(arguments)};
  if (const std::optional<std::string> range = arguments.text("range")) {
    const std::vector<double> ends = read_numbers("range", *range);
    if (ends.size() != 2 || options.strategy != Strategy::mix) {
      fail(ErrorKind::usage, "--range takes LO,HI, and goes with --strategy mix");
    }
    options.range = {ends.front(), ends.back()};
  }
  // The flags are about the scorer's numbers, and not about the run's own metric.
  const std::optional<Direction> direction =
      std::exchange(options.average.selection.direction, std::nullopt);
  if (!direction) {
    fail(ErrorKind::usage, "is a higher or a lower score better? Add --maximize or --minimize");
  }
  options.direction = *direction;
  return options;
}

std::string table_row(const Trial& trial, Strategy strategy, const TrialNames& names) {
  std::string inputs = names.describe(trial);
  if (trial.inputs.size() > 1 && strategy == Strategy::greedy) {
    inputs = "the soup and " + names.of(trial.inputs.back());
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
  for (const OptionGroup& group : {content_group(), merge_group(), output_group({})}) {
    for (const Option& option : group.options) {
      // It goes by age, and the list is not in that order.
      if (option.name == "weighting") continue;
      // A search lets SLERP and Model Stock have one input, but `average` would refuse that.
      const Method method = result.average.method;
      if (option.name == "method" && result.average.inputs.size() == 1 &&
          (method == Method::slerp || method == Method::model_stock))
        continue;
      std::vector<std::string> values = arguments.all(option.name);
      if (!option.repeats && !values.empty()) values = {values.back()};
      for (const std::string& value : values) {
        words.push_back(
            fmt::format("--{}{}", option.name, option.value.empty() ? "" : '=' + value));
      }
    }
  }
  return words;
}

void report_search(const SearchResult& result, const Diagnostics& failures,
                   const Arguments& arguments, Console& console) {
  const TrialNames names(arguments.paths);
  const Trial& winner = result.trials[result.winner];
  const Trial& baseline = result.trials.front();
  const double score = winner.score.value.value_or(0);
  const double gain = std::abs(score - baseline.score.value.value_or(score));
  const std::vector<std::string> command = reproducing_command(result, arguments);
  console.note("");
  summarise(result.average, true, console);
  console.note(baseline.score.value
                   ? fmt::format("It scores {:.6g}, against {:.6g} for {}: a gain of {:.4g}.",
                                 score, *baseline.score.value, names.describe_baseline(baseline),
                                 gain)
                   : fmt::format("It scores {:.6g}. The single checkpoint got no score.", score));
  console.note("To make it again: " + shell_line(command));
  if (!console.json) {
    console.print_path(result.average.output);
    return;
  }
  AverageResult average = result.average;
  report_in(average, console.usage_warnings, {});
  report_in(average, failures, {});
  OrderedJson json = to_json(average);
  json.update({{"score", score},
               {"baseline", or_null(baseline.score.value)},
               {"gain", baseline.score.value ? OrderedJson(gain) : OrderedJson()},
               {"command", command},
               {"winner", result.winner},
               {"mix", or_null(winner.mix)}});
  for (const Trial& trial : result.trials) {
    OrderedJson& fields = json["trials"].emplace_back(OrderedJson{
        {"inputs", std::vector<std::string>(trial.inputs.begin(), trial.inputs.end())},
        {"score", or_null(trial.score.value)},
        {"cached", trial.cached},
        {"failure", trial.score.value ? OrderedJson() : OrderedJson(trial.score.failure)}});
    if (trial.mix) fields["mix"] = *trial.mix;
  }
  console.print_json(json);
}

void run_search(const Arguments& arguments, Console& console) {
  const fs::path output = arguments.required("output");
  const std::optional<std::string> plot = arguments.text("plot");
  if (plot &&
      (is_folder(*plot) || looks_like_checkpoint(*plot) || resolved(*plot) == resolved(output))) {
    fail(ErrorKind::usage, "--plot would replace {}. Name an SVG file", quote(*plot));
  }
  const bool asks = arguments.has("ask");
  if (asks && !arguments.command.empty()) fail(ErrorKind::usage, "give either --ask or a scorer");
  arguments.at_most_one({"score-regex", "score-key"});
  SearchOptions options = read_search_options(arguments, output, console);
  if (asks ? options.jobs > 1 : arguments.has("send-weights")) {
    fail(ErrorKind::usage, "--jobs goes with a command, and --send-weights with --ask");
  }
  OptionNames scoring;
  for (const std::string_view name : {"--ask", "--score-regex", "--score-key", "--timeout"}) {
    if (arguments.has(name.substr(2))) scoring.push_back(name);
  }
  warn_of_usage(check_combinations(scoring), options.average.run, console);
  if (arguments.has("send-weights")) {
    options.take_candidate = [&](uint64_t offset, std::string_view bytes, uint64_t total) {
      console.print_json({{"offset", offset}, {"size", bytes.size()}, {"total", total}});
      console.print(bytes);
    };
  }
  Diagnostics doubts;
  const ScoringCommand command = {
      .words = arguments.command,
      .pattern = arguments.text("score-regex").value_or(""),
      .key = arguments.text("score-key").value_or(""),
      .timeout_seconds = arguments.seconds("timeout"),
      .on_doubt = [&](const std::string& message) {
        doubts.add(warn_now(Code::ambiguous_score, message, options.average.run, console));
      }};
  const Scorer scorer = asks ? asking_scorer(console) : command_scorer(command, console);

  bool first = true;
  Diagnostics failures;
  options.on_trial = [&](const Trial& trial) {
    if (std::exchange(first, false)) console.note(" size  score         checkpoints");
    console.note(table_row(trial, options.strategy, TrialNames(arguments.paths)));
    if (!trial.score.value) {
      failures.add(
          warn_now(Code::command_failed, trial.score.failure, options.average.run, console));
    }
  };
  const SearchResult result = search(arguments.paths, output, scorer, options);
  if (plot)
    replace_small_file(*plot, score_plot(result, options, TrialNames(arguments.paths)),
                       options.average.run.fsync);
  failures.add(doubts);
  report_search(result, failures, arguments, console);
}

}  // namespace

Command search_command() {
  return {
      {.name = "search",
       .usage = "search RUN -o OUTPUT --maximize|--minimize [OPTION...] -- CMD {}",
       .summary = "Find the average that scores best under a command of yours.",
       .groups =
           {{"Search",
             {{"strategy", "window|greedy|mix", "Which candidates to try (default: window)"},
              {"range", "LO,HI",
               "For mix: where to look for the a in (1 - a) A + a B (default: 0,1)"},
              {"jobs", "N", "Score this many at once. {slot} in CMD becomes 0 to N - 1"},
              {"keep-optimizer", "", "Give the scorer candidates that have the optimizer's state"},
              {"max-evals", "N", "Try at most this many"},
              {"score-regex", "REGEX",
               "Its one group is the score, in either stream (default: the last number on "
               "the last line of standard output)"},
              {"score-key", "NAME",
               "The score is this field of the JSON object or Python dict that the scorer prints "
               "last"},
              {"timeout", "SECONDS", "End a scorer that runs for longer"},
              {"scores", "FILE",
               "Where scores are kept (default: ckavg-scores.json beside the output). Empty "
               "for nowhere"},
              {"scorer-name", "TEXT", "Keep the scores under this name, and not under the command"},
              {"ask", "",
               "In place of CMD, print each candidate as JSON and read its score from "
               "standard input"},
              {"send-weights", "",
               "With --ask, print each candidate's weights too, and write no file"},
              {"plot", "FILE.svg", "Draw the scores"}}},
            output_group({{"o,output", "PATH", "Where the best candidate goes"}}),
            selection_group(),
            content_group(),
            merge_group(),
            run_group({kCacheOption})},
       .examples =
           "  ckavg search runs/bert -o best --maximize -- python evaluate.py {}\n"
           "  ckavg search base tuned -o best --strategy mix --align --maximize -- ./score.sh {}\n"
           "  ckavg search checkpoints -o best.pt --minimize --score-regex '\\| loss (\\S+)' \\\n"
           "      -- fairseq-validate data-bin --task translation --batch-size 64 --path {}\n",
       .takes_command = true,
       .common = {{"output", "Where the best candidate goes"},
                  {"maximize", "A higher score is better"},
                  {"minimize", "A lower score is better"},
                  {"strategy", "Which candidates to try"},
                  {"last", "Search among the newest N checkpoints"},
                  {"max-evals", "Score at most this many candidates"},
                  {"score-regex", "Where the score is in the output of CMD"},
                  {"jobs", "Score this many candidates at once"},
                  {"json", "Print the result, or the error, as JSON"}}},
      run_search};
}

}  // namespace ckavg::cli
