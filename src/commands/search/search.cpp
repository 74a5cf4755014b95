#include "ckavg/search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "base/text.h"
#include "commands/average/job.h"
#include "commands/average/option_checks.h"
#include "commands/search/score_store.h"
#include "commands/search/strategies.h"
#include "publish/inventory.h"
#include "store/files.h"
#include "store/local/local_store.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// A run's checkpoints, newest or best first. Listed ones count as oldest first, as everywhere.
Choice choose_pool(const std::vector<fs::path>& run, const SearchOptions& options) {
  const Selection& selection = options.average.selection;
  if (run.empty()) fail(ErrorKind::usage, "no run is named");
  if (!selects(selection) && (run.size() > 1 || !is_folder(run.front()))) {
    return Choice::newest_first(run);
  }
  Examiner examiner;
  // The scorer's direction also serves for a metric of the run's that has none of its own.
  return choose_from(scan_run(run, selection, examiner), selection, examiner, options.direction);
}

std::string version_of(const fs::path& checkpoint) {
  const Inventory files(checkpoint);
  return fmt::format("{}@{}", files.read_fingerprint(), files.modified());
}

class Search {
 public:
  Search(Choice pool, const fs::path& output, const Scorer& scorer, const SearchOptions& options)
      : pool_(std::move(pool)),
        output_(output),
        scorer_(scorer),
        options_(options),
        recipe_(describe_options(options.average, output)),
        store_(options.scores_file, options.scorer_name) {
    for (const Choice::Input& input : pool_.inputs) versions_.push_back(version_of(input.path));
  }

  SearchResult run() && {
    store_of(output_).recover(output_);
    // A mismatch, or an output that cannot be replaced, should not wait for hours of scoring.
    AverageOptions rehearsal = options_.average;
    rehearsal.dry_run = true;
    Job job(pool_, rehearsal, output_);
    job.publish(output_);
    // The first release averaged only the model, so its scores do not hold for more than that.
    for (const std::string& key : job.further_keys()) recipe_ += " +" + shell_word(key);

    const auto strategy = options_.strategy == Strategy::window ? try_windows : try_greedy_soup;
    strategy(pool_.inputs.size(),
             static_cast<size_t>(options_.max_evals.value_or(std::numeric_limits<int64_t>::max())),
             [&](const Subset& subset) { return evaluate(subset); });
    publish_winner();
    return std::move(result_);
  }

 private:
  [[nodiscard]] Choice choice_of(const Subset& subset) const {
    Choice choice{.diagnostics = pool_.diagnostics,
                  .is_listed = pool_.is_listed,
                  .doubts = pool_.doubts,
                  .run = pool_.run};
    for (const size_t member : subset) {
      const Choice::Input& input = pool_.inputs[member];
      const auto is_older = [&](size_t other) { return pool_.inputs[other].rank < input.rank; };
      choice.inputs.push_back(
          {input.path, static_cast<size_t>(std::ranges::count_if(subset, is_older)), {}});
    }
    return choice;
  }

  [[nodiscard]] std::optional<double> merit_of(const Trial& trial) const {
    if (!trial.score.value) return std::nullopt;
    return options_.direction == Direction::maximize ? *trial.score.value : -*trial.score.value;
  }

  std::optional<double> evaluate(const Subset& subset) {
    const Choice choice = choice_of(subset);
    Trial trial;
    std::string key = recipe_;
    for (size_t i = 0; i < subset.size(); ++i) {
      trial.inputs.push_back(choice.inputs[i].path);
      key += fmt::format(" {}#{}", versions_[subset[i]], choice.inputs[i].rank);
    }
    trial.score.value = store_.find(key);
    trial.cached = trial.score.value.has_value();
    if (!trial.cached) {
      trial.score = write_and_score(subset);
      if (trial.score.value) store_.add(key, *trial.score.value);
    }
    if (options_.on_trial) options_.on_trial(trial);
    subsets_.push_back(subset);
    result_.trials.push_back(std::move(trial));
    return merit_of(result_.trials.back());
  }

  // The candidate has the output's own name, since loaders go by the suffix.
  Score write_and_score(const Subset& subset) {
    AverageOptions scratch_options = options_.average;
    scratch_options.run.fsync = false;
    const std::shared_ptr<const fs::path> scratch = make_scratch_folder(output_);
    const fs::path candidate = *scratch / "candidate" / base_name(output_);
    open_unchanged(subset, scratch_options).publish(candidate);
    Score score = scorer_(candidate);
    check_interrupt(options_.average.run);
    refresh_stores();  // Scoring can take hours.
    if (score.value && !std::isfinite(*score.value)) {
      return {.failure = fmt::format("the score {} is not finite", *score.value)};
    }
    return score;
  }

  // Once the inputs are open, the engine notices any change. This covers the time before.
  [[nodiscard]] Job open_unchanged(const Subset& subset, const AverageOptions& options) const {
    Job job(choice_of(subset), options, output_);
    for (const size_t member : subset) {
      if (version_of(pool_.inputs[member].path) == versions_[member]) continue;
      fail(ErrorKind::io, "{} changed during the search. Run it again: the other scores are kept",
           quote(pool_.inputs[member].path.native()));
    }
    return job;
  }

  void publish_winner() {
    const std::vector<Trial>& trials = result_.trials;
    const auto winner = std::ranges::max_element(trials, {}, [&](const Trial& trial) {
      return std::pair(merit_of(trial), -std::ssize(trial.inputs));
    });
    if (!winner->score.value) {
      fail(ErrorKind::command, "no candidate got a score, so there is no output. The last: {}",
           trials.back().score.failure);
    }
    result_.winner = static_cast<size_t>(winner - trials.begin());
    const Subset& subset = subsets_[result_.winner];
    result_.average = open_unchanged(subset, options_.average).publish(output_);
    if (options_.average.weighting.empty()) return;
    const std::vector<double> by_age = scheduled_weights(options_.average.weighting, subset.size());
    for (const Choice::Input& input : choice_of(subset).inputs) {
      result_.weights.push_back(by_age[input.rank]);
    }
  }

  Choice pool_;
  const fs::path& output_;
  const Scorer& scorer_;
  const SearchOptions& options_;
  std::string recipe_;  // How the stored scores' keys begin.
  ScoreStore store_;
  std::vector<std::string> versions_;  // One for each of the pool.
  std::vector<Subset> subsets_;        // One for each trial.
  SearchResult result_;
};

}  // namespace

SearchResult search(const std::vector<fs::path>& run, const fs::path& output, const Scorer& scorer,
                    const SearchOptions& options) {
  const StoreScope scope(options.average.run);
  check_repeatable(options.average, "a search");
  check_named(output);
  if (options.max_evals && *options.max_evals < 1) {
    fail(ErrorKind::usage, "--max-evals must be 1 or more");
  }
  if (!options.scores_file.empty() && is_within(options.scores_file, output)) {
    fail(ErrorKind::usage, "the scores cannot be kept in the output, which is replaced");
  }
  return Search(choose_pool(run, options), output, scorer, options).run();
}

}  // namespace ckavg
