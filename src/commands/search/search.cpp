#include "ckavg/search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <set>

#include "base/context.h"
#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "commands/search/pipeline.h"
#include "commands/search/pool.h"
#include "commands/search/score_store.h"
#include "store/download_cache.h"
#include "store/files.h"
#include "store/local/local_store.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

class CallbackSink final : public Sink {
 public:
  CallbackSink(const SearchOptions& options, uint64_t size) : options_(options), size_(size) {}

  void write(uint64_t offset, std::string_view bytes) override {
    const std::scoped_lock lock(mutex_);
    options_.take_candidate(offset, bytes, size_);
  }

  void finish() override {}

 private:
  const SearchOptions& options_;
  uint64_t size_;
  std::mutex mutex_;
};

class Search {
 public:
  Search(const std::vector<fs::path>& run, const fs::path& output, const Scorer& scorer,
         const SearchOptions& options, const Recipe& recipe)
      : pool_(run, options, recipe),
        output_(output),
        scorer_(scorer),
        options_(options),
        recipe_(recipe),
        digest_(recipe.digest(output)),
        store_(options.scores_file, options.scorer_name) {}

  SearchResult run() && {
    const bool is_mix = options_.strategy == Strategy::mix;
    if (is_mix && pool_.size() != 2) {
      fail(ErrorKind::usage, "--strategy mix takes two checkpoints, and not {}", pool_.size());
    }
    store_of(output_).recover(output_);
    const ContextScope scope(caching_in(
        std::make_shared<DownloadCache>(DownloadCache::Keeps::everything, options_.cache)));
    check_by_dry_run();
    constexpr int64_t kUsualMixes = 13;
    const auto budget = static_cast<size_t>(
        options_.max_evals.value_or(is_mix ? kUsualMixes : std::numeric_limits<int64_t>::max()));
    const Evaluate evaluate = std::bind_front(&Search::evaluate, this);
    if (is_mix) try_mixes(options_.range, budget, evaluate);
    if (options_.strategy == Strategy::window) try_windows(pool_.size(), budget, evaluate);
    if (options_.strategy == Strategy::greedy) try_greedy_soup(pool_.size(), budget, evaluate);
    publish_winner();
    return std::move(result_);
  }

 private:
  // Does a dry run first, so that mismatched inputs or an output that cannot be replaced are
  // reported before hours of scoring.
  void check_by_dry_run() {
    Recipe rehearsal = recipe_;
    rehearsal.execution.dry_run = true;
    Job job(pool_.all(), rehearsal, output_);
    job.publish(output_);
    // The first release averaged only the model, so its cached scores are invalid if further sets
    // of weights are averaged.
    for (const std::string& key : job.plan().further_keys()) digest_ += " +" + shell_word(key);
    digest_ += job.plan().describe_corrections() + job.describe_base();

    if (options_.keep_optimizer || job.donor().format.loads_only_whole) return;
    rehearsal.output.drop_optimizer = true;
    try {
      Job(pool_.all(), rehearsal, output_).lay_out(output_);
      scores_without_optimizer_ = true;
    } catch (const Error& error) {
      // Some formats cannot do without the optimizer.
      if (error.kind() != ErrorKind::unsupported && error.kind() != ErrorKind::usage) throw;
    }
  }

  [[nodiscard]] Recipe recipe_for(const Candidate& candidate) const {
    Recipe recipe = recipe_;
    if (candidate.mix) recipe.weighing.listed = {*candidate.mix, 1 - *candidate.mix};
    return recipe;
  }

  [[nodiscard]] bool lacks_an_input(const Candidate& candidate) const {
    return std::ranges::any_of(candidate.subset,
                               [&](size_t member) { return pool_.is_gone(member); });
  }

  // Calls `use` with the candidate's job, or returns false if one of the candidate's checkpoints
  // was deleted before the job opened it. The engine notices any later change by itself.
  bool with_job(const Candidate& candidate, const Recipe& recipe, const fs::path& output,
                const std::function<void(Job&)>& use) const {
    try {
      Job job(pool_.choice_of(candidate.subset), recipe, output);
      if (lacks_an_input(candidate)) return false;
      use(job);
      return true;
    } catch (const Error& error) {
      if (is_no_fault_of_the_file(error)) throw;
      refresh_stores();
      if (lacks_an_input(candidate)) return false;
      throw;
    }
  }

  // Writes a candidate into a scratch folder. The candidate gets the output's base name, since
  // loaders choose the format by the suffix.
  [[nodiscard]] CandidatePath write(const Candidate& candidate) const {
    Recipe recipe = recipe_for(candidate);
    if (scores_without_optimizer_) recipe.output.drop_optimizer = true;
    RunOptions& run = recipe.execution.run;
    run.fsync = false;
    run.progress = nullptr;
    run.should_stop = current_context().should_stop;
    const std::shared_ptr<const fs::path> scratch = make_scratch_folder(output_);
    const auto both = std::make_shared<std::pair<CandidatePath, fs::path>>(
        scratch, *scratch / "candidate" / base_name(output_));
    return with_job(candidate, recipe, output_, [&](Job& job) { job.publish(both->second); })
               ? CandidatePath(both, &both->second)
               : nullptr;
  }

  [[nodiscard]] std::optional<Score> stream_and_score(const Candidate& candidate) const {
    Recipe recipe = recipe_for(candidate);
    recipe.output.format = OutputFormat::safetensors;
    recipe.output.max_shard_size.reset();
    const fs::path name = "candidate.safetensors";
    const auto pass_on = [&](Job& job) {
      Layout layout = job.lay_out(name);
      job.write(layout, [&](const OutputFile& file) {
        return std::make_unique<CallbackSink>(options_, file.size);
      });
    };
    return with_job(candidate, recipe, name, pass_on) ? std::optional(scorer_({})) : std::nullopt;
  }

  void score_all(const std::vector<Candidate>& candidates,
                 const std::function<void(size_t, std::optional<Score>)>& take) const {
    if (options_.take_candidate) {
      for (size_t i = 0; i < candidates.size(); ++i) take(i, stream_and_score(candidates[i]));
      return;
    }
    Pipeline{
        .write = [&](size_t i) { return write(candidates[i]); }, .score = scorer_, .take = take}
        .run(candidates.size(), static_cast<size_t>(options_.jobs), options_.average.run);
  }

  [[nodiscard]] Trial trial_of(const Candidate& candidate, Score score, bool is_cached) const {
    Trial trial{.score = std::move(score), .cached = is_cached, .mix = candidate.mix};
    for (const size_t member : candidate.subset)
      trial.inputs.push_back(pool_.all().inputs[member].path);
    return trial;
  }

  // Trials are reported in the order of their candidates, whatever order the scores arrive in.
  void try_batch(const std::vector<Candidate>& batch) {
    std::vector<std::optional<Trial>> trials(batch.size());
    std::vector<bool> is_done(batch.size());
    std::vector<Candidate> unscored;
    std::vector<size_t> places;
    for (size_t i = 0; i < batch.size(); ++i) {
      const std::optional<double> stored = store_.find(digest_ + pool_.key_of(batch[i]));
      is_done[i] = stored.has_value();
      if (stored) {
        trials[i] = trial_of(batch[i], {stored}, true);
      } else {
        unscored.push_back(batch[i]);
        places.push_back(i);
      }
    }
    size_t reported = 0;
    const auto report = [&] {
      for (; reported < batch.size() && is_done[reported]; ++reported) {
        const std::optional<Trial>& trial = trials[reported];
        if (!trial) continue;
        if (options_.on_trial) options_.on_trial(*trial);
        candidates_.push_back(batch[reported]);
        result_.trials.push_back(*trial);
      }
    };
    report();
    score_all(unscored, [&](size_t i, std::optional<Score> score) {
      check_interrupt(options_.average.run);
      refresh_stores();  // Scoring can take hours.
      if (score && score->value && !std::isfinite(*score->value)) {
        score = Score{.failure = fmt::format("the score {} is not finite", *score->value)};
      }
      if (score && score->value) store_.add(digest_ + pool_.key_of(unscored[i]), *score->value);
      if (score) trials[places[i]] = trial_of(unscored[i], *score, false);
      is_done[places[i]] = true;
      report();
    });
  }

  // Returns each candidate's merit. A checkpoint that the trainer deletes meanwhile is removed from
  // the candidates that are yet to be scored.
  std::vector<Merit> evaluate(std::vector<Candidate> wanted) {
    const auto place_of = [&](const Candidate& candidate) {
      return static_cast<size_t>(std::ranges::find(candidates_, candidate) - candidates_.begin());
    };
    for (bool may_be_more = true; may_be_more;) {
      std::vector<Candidate> batch;
      for (Candidate& candidate : wanted) {
        if (place_of(candidate) < candidates_.size()) continue;
        std::erase_if(candidate.subset, [&](size_t member) { return gone_.contains(member); });
        const bool is_possible = candidate.subset.size() >= (candidate.mix ? 2U : 1U);
        if (is_possible && place_of(candidate) == candidates_.size() &&
            std::ranges::count(batch, candidate) == 0) {
          batch.push_back(candidate);
        }
      }
      const size_t expected = candidates_.size() + batch.size();
      try_batch(batch);
      may_be_more = candidates_.size() < expected && record_deleted_inputs(batch);
    }
    std::vector<Merit> merits;
    for (const Candidate& candidate : wanted) {
      const size_t place = place_of(candidate);
      merits.push_back(place < candidates_.size() ? merit_of(result_.trials[place]) : std::nullopt);
    }
    return merits;
  }

  // Adds the candidates' deleted checkpoints to `gone_`, with a warning. Returns whether any was
  // new.
  bool record_deleted_inputs(const std::vector<Candidate>& candidates) {
    std::set<size_t> members;
    for (const Candidate& candidate : candidates)
      members.insert(candidate.subset.begin(), candidate.subset.end());
    const size_t known = gone_.size();
    for (const size_t member : members) {
      if (gone_.contains(member) || !pool_.is_gone(member)) continue;
      gone_.insert(member);
      found_.add(Code::input_left_out,
                 "{} was deleted during the search, so no candidate that includes it can win",
                 quote(pool_.all().inputs[member].path.native()));
    }
    return gone_.size() > known;
  }

  [[nodiscard]] Merit merit_of(const Trial& trial) const {
    if (!trial.score.value) return std::nullopt;
    return options_.direction == Direction::maximize ? *trial.score.value : -*trial.score.value;
  }

  void check_scores_differ() {
    std::multiset<double> scores;
    for (const Trial& trial : result_.trials) {
      if (trial.score.value) scores.insert(*trial.score.value);
    }
    if (scores.size() < 2 || *scores.begin() != *scores.rbegin()) return;
    found_.add(Code::equal_scores,
               "all {} candidates scored {}. Does the scorer load the candidate, and is the right "
               "number read as its score?",
               scores.size(), *scores.begin());
  }

  // Among equal scores, the candidate with fewer inputs wins, and then the earlier one.
  void publish_winner() {
    const std::vector<Trial>& trials = result_.trials;
    check_scores_differ();
    const auto standing = [&](size_t i) {
      return std::pair(merit_of(trials[i]), -std::ssize(trials[i].inputs));
    };
    for (const size_t i : order_by(trials.size(), standing, std::greater())) {
      if (!trials[i].score.value) break;
      const auto publish = [&](Job& job) {
        job.report(found_);
        result_.winner = i;
        result_.average = job.publish(output_);
        for (const AveragedInput& input : result_.average.inputs) {
          result_.weights.push_back(input.unscaled_weight);
        }
        const bool was_asked = candidates_[i].mix || !recipe_.weighing.rule.text.empty();
        const auto [least, most] = std::ranges::minmax(result_.weights);
        if (!was_asked && least == most) result_.weights.clear();
      };
      if (with_job(candidates_[i], recipe_for(candidates_[i]), output_, publish)) return;
      record_deleted_inputs({candidates_[i]});
    }
    if (!gone_.empty() || trials.empty()) {
      fail(ErrorKind::io,
           "every candidate with a score has a checkpoint that was deleted meanwhile, so there is "
           "no output");
    }
    fail(ErrorKind::command,
         "no candidate got a score, so there is no output. The last failure: {}",
         trials.back().score.failure);
  }

  Pool pool_;
  const fs::path& output_;
  const Scorer& scorer_;
  const SearchOptions& options_;
  const Recipe& recipe_;
  std::string digest_;  // The prefix of every key in `store_`.
  ScoreStore store_;
  bool scores_without_optimizer_ = false;
  std::vector<Candidate> candidates_;  // One for each trial.
  std::set<size_t> gone_;
  Diagnostics found_;
  SearchResult result_;
};

// Checks a search's own options, and resolves the options of its candidates.
Recipe resolve_search(const SearchOptions& options, const fs::path& output) {
  OptionNames context = {"a search"};
  if (options.strategy == Strategy::mix) context.emplace_back("--strategy mix");
  if (options.keep_optimizer) context.emplace_back("--keep-optimizer");
  if (options.take_candidate) context.emplace_back("--send-weights");
  Recipe recipe = resolve(options.average, context);
  check_named(output);
  if (options.max_evals && *options.max_evals < 1) {
    fail(ErrorKind::usage, "--max-evals must be 1 or more");
  }
  if (options.jobs < 1 || options.jobs > 1024) fail(ErrorKind::usage, "--jobs takes 1 to 1024");
  const auto [low, high] = options.range;
  if (!(low < high && low > -1e6 && high < 1e6))
    fail(ErrorKind::usage, "--range takes LO,HI with LO below HI");
  if (!options.scores_file.empty() && is_within(options.scores_file, output)) {
    fail(ErrorKind::usage, "the scores cannot be kept in the output, which is replaced");
  }
  return recipe;
}

}  // namespace

SearchResult search(const std::vector<fs::path>& run, const fs::path& output, const Scorer& scorer,
                    const SearchOptions& options) {
  const StoreScope scope(options.average.run);
  const Recipe recipe = resolve_search(options, output);
  return Search(run, output, scorer, options, recipe).run();
}

}  // namespace ckavg
