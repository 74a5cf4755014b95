#include "select/series.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/conventions.h"
#include "select/metric.h"
#include "store/files.h"

namespace ckavg {
namespace {

using Members = std::vector<Member>;

bool has_word(const Member& member, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(member.name.words,
                             [&](const std::string& word) { return is_one_of(word, words); });
}

bool is_starting_point(const Member& member) {
  return has_word(member, {"pretrained", "pretrain", "init", "initial", "base", "baseline",
                           "teacher", "original"});
}

// Returns whether the name suggests training state, such as an optimizer's. In a flat format, only
// the name shows that such a file holds no weights.
bool is_named_as_state(const Member& member) {
  return has_word(member, {"optimizer", "optim", "scheduler", "rng", "scaler"});
}

// Returns a --pattern that matches `names`, or "" unless they differ in exactly one number.
std::string pattern_for(const std::vector<std::string>& names) {
  static const Pattern runs(R"((\d+|\D+))");
  static const Pattern special(R"([^\w/=-])");
  const std::vector<Pattern::Groups> first = runs.find_all(names.front());
  std::set<size_t> varying;
  for (const std::string& name : names) {
    const std::vector<Pattern::Groups> own = runs.find_all(name);
    if (own.size() != first.size()) return "";
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i] != first[i]) varying.insert(i);
    }
  }
  if (varying.size() != 1 || !parse_integer(first[*varying.begin()].front())) return "";
  std::string pattern;
  for (size_t i = 0; i < first.size(); ++i)
    pattern += varying.contains(i) ? R"((\d+))" : special.replace(first[i].front(), R"(\$&)");
  return pattern;
}

// Chooses the series among the candidates of one folder.
class SeriesChooser {
 public:
  SeriesChooser(Run& run, const Selection& selection, CheckpointCache& cache)
      : run_(run), selection_(selection), cache_(cache) {}

  Members choose(Members candidates) && {
    pass_over_data(candidates);
    split_into_series(std::move(candidates));
    drop_what_is_no_model();
    if (uses_metric(selection_)) keep_the_one_with_the_metric();
    join_those_that_follow_each_other();
    set_lone_files_aside();
    join_those_that_share_a_checkpoint();
    if (series_.size() > 1 && !can_be_ordered_by_content()) refuse(series_);

    Members kept;
    for (Members& series : series_) std::ranges::move(series, std::back_inserter(kept));
    add_unnumbered(kept);
    return kept;
  }

 private:
  // Skips files of plain arrays, such as .npz, if there are numbered checkpoints in a dedicated
  // format. The arrays are then the run's results, and not weights.
  void pass_over_data(Members& candidates) {
    const auto is_data = [](const Member& member) {
      return is_data_suffix(member.name.suffix) && !member.text.ends_with(".weights.h5");
    };
    const auto is_model = [&](const Member& member) {
      return !is_data(member) && member.is_numbered() && cache_.holds_weights(member);
    };
    if (std::ranges::none_of(candidates, is_data) || std::ranges::none_of(candidates, is_model))
      return;
    std::erase_if(candidates, [&](const Member& member) {
      if (is_data(member)) run_.pass_over(member, "files of plain arrays");
      return is_data(member);
    });
  }

  void split_into_series(Members candidates) {
    using Key = std::tuple<std::set<std::string>, std::set<std::string>, std::string>;
    std::map<Key, Members> by_key;
    for (Member& member : candidates) {
      const Name& name = member.name;
      Members& list =
          member.is_numbered() ? by_key[{name.words, name.identity, name.suffix}] : unnumbered_;
      list.push_back(std::move(member));
    }
    // Each series is newest first, as the candidates were.
    for (auto& [key, members] : by_key) add_series(std::move(members));
    std::ranges::stable_sort(series_, std::greater(), &Members::size);
  }

  // Adds `members`, whose names have the same words, as one series, even if some are named by epoch
  // and others by step. But if two schemes have different weights at the same numbers, as
  // "swa_epoch_N" and "swa_model_N" do, each scheme becomes a series.
  void add_series(Members members) {
    std::map<std::string, Members> by_scheme;
    for (const Member& member : members) by_scheme[member.name.scheme].push_back(member);
    const auto collide = [&](const auto& a, const auto& b) {
      const Member& x = a.second.front();
      const Member& y = b.second.front();
      const bool count_alike =
          x.name.count || y.name.count || x.name.step.has_value() == y.name.step.has_value();
      return a.first < b.first && a.second.size() > 1 && b.second.size() > 1 && count_alike &&
             x.name.order == y.name.order && a.second[1].name.order == b.second[1].name.order &&
             cache_.compare(x, y) != Likeness::same;
    };
    const bool are_several =
        !run_.profile->is_known() && by_scheme.size() < 10 &&
        std::ranges::any_of(
            by_scheme,
            [&](const auto& a) {
              return std::ranges::any_of(by_scheme, [&](const auto& b) { return collide(a, b); });
            });
    if (!are_several) {
      series_.push_back(std::move(members));
      return;
    }
    for (auto& [scheme, own] : by_scheme) series_.push_back(std::move(own));
  }

  // Returns whether `later` continues the training where `earlier` ends. A second stage of training
  // may add a word to the names, and a resume may save into a folder with the next version number.
  bool follows(Members& earlier, Members& later) {
    const auto is_version = [](const std::string& identity) {
      return identity.starts_with("version=");
    };
    Member& end = earlier.front();
    Member& start = later.back();
    const bool is_resume = end.name.identity < start.name.identity &&
                           end.name.words == start.name.words && end.name.identity.size() == 1 &&
                           is_version(*end.name.identity.begin()) && contains(start.text, "/");
    const bool is_respelled = end.name.identity == start.name.identity &&
                              end.name.suffix == start.name.suffix && earlier.size() > 1 &&
                              later.size() > 1 &&
                              (std::ranges::includes(start.name.words, end.name.words) ||
                               std::ranges::includes(end.name.words, start.name.words));
    if (!is_resume && !is_respelled) return false;
    cache_.open(end);
    cache_.open(start);
    const std::partial_ordering order = end.name.count && start.name.count
                                            ? end.name.count <=> start.name.count
                                            : compare_progress(end, start);
    return order < 0 && !(compare_stored(end, start) > 0) &&
           end.facts.settings == start.facts.settings &&
           cache_.compare(end, start) == Likeness::related;
  }

  void join_those_that_follow_each_other() {
    constexpr size_t kMostSeries = 20;
    if (series_.size() < 2 || series_.size() > kMostSeries) return;
    std::vector<Members> in_order = series_;
    const auto start_of = [](const Members& series) { return series.back().name.order; };
    std::ranges::stable_sort(in_order, {}, start_of);
    for (size_t i = 1; i < in_order.size(); ++i) {
      if (!follows(in_order[i - 1], in_order[i])) return;
    }
    Members all;
    for (Members& series : std::views::reverse(in_order))
      std::ranges::move(series, std::back_inserter(all));
    std::set<std::string> words;
    std::set<std::string> identity;
    for (const Member& member : all) {
      words.insert(member.name.words.begin(), member.name.words.end());
      identity.insert(member.name.identity.begin(), member.name.identity.end());
    }
    const Name newest = all.front().name;
    for (Member& member : all) {
      member.name.words = words;
      member.name.identity = identity;
      if (member.name.order.size() == newest.order.size()) member.name.scheme = newest.scheme;
    }
    series_ = {std::move(all)};
  }

  // Passes over the series that are `unwanted`, unless all are.
  template <typename Test>
  void pass_over_if(const Test& unwanted, const std::string& reason) {
    if (series_.size() < 2) return;
    const auto rest =
        std::ranges::stable_partition(series_, [&](Members& series) { return !unwanted(series); });
    if (rest.size() == series_.size()) return;
    for (const Member& member : rest | std::views::join) run_.pass_over(member, reason);
    series_.erase(rest.begin(), rest.end());
  }

  void drop_what_is_no_model() {
    const auto has_no_weights = [&](const Members& series) {
      return !cache_.holds_weights(series.front()) && !cache_.holds_weights(series.back());
    };
    pass_over_if(has_no_weights, "what holds no weights, or does not open");
    pass_over_if([](const Members& series) { return is_named_as_state(series.front()); },
                 "what holds no weights, or does not open");
    pass_over_if(
        [](const Members& series) {
          return series.size() == 1 && is_starting_point(series.front());
        },
        "what training started from");
  }

  void keep_the_one_with_the_metric() {
    const auto lacks_it = [&](Members& series) {
      return std::ranges::none_of(series, [&](Member& member) {
        cache_.open(member);
        return member.problem || has_metric(member, selection_.metric);
      });
    };
    pass_over_if(lacks_it, "a series that lacks the metric");
  }

  // Moves series of a single file to `run_.outsiders`. account.cpp checks those files after the
  // choice is made, since only then is it known whether they matter.
  void set_lone_files_aside() {
    while (series_.size() > 1 && series_.front().size() > 1 && series_.back().size() == 1) {
      run_.outsiders.push_back(std::move(series_.back().front()));
      series_.pop_back();
    }
  }

  // Returns whether two series have identical weights at the same step. That shows that two
  // callbacks of one training wrote them.
  bool share_a_checkpoint(Members& a, Members& b) {
    if (a.front().name.identity != b.front().name.identity) return false;
    constexpr size_t kNewest = 50;
    for (Member& second : b | std::views::take(kNewest)) {
      cache_.open(second);
      for (Member& first : a | std::views::take(kNewest)) {
        cache_.open(first);
        if (compare_progress(first, second) == 0)
          return cache_.compare(first, second) == Likeness::same;
      }
    }
    return false;
  }

  void join_those_that_share_a_checkpoint() {
    while (series_.size() > 1 && share_a_checkpoint(series_.front(), series_.back())) {
      std::ranges::move(series_.back(), std::back_inserter(series_.front()));
      series_.pop_back();
    }
  }

  // Handles names such as hashes, which contain numbers by chance, so that each file looks like its
  // own series. If every series is one such file and stores a step or an epoch, moves them all to
  // `unnumbered_` and returns true.
  bool can_be_ordered_by_content() {
    const auto is_chance = [&](Members& series) {
      Member& member = series.front();
      cache_.open(member);
      return series.size() == 1 && member.name.count && member.name.identity.empty() &&
             (member.facts.step || member.facts.epoch);
    };
    if (!std::ranges::all_of(series_, is_chance)) return false;
    for (Members& series : series_) {
      Name& name = series.front().name;
      name = {.suffix = name.suffix, .metrics = name.metrics};
      unnumbered_.push_back(std::move(series.front()));
    }
    series_.clear();
    return true;
  }

  [[noreturn]] void refuse(const std::vector<Members>& all) const {
    std::string shown;
    for (auto series = all.begin(); series != all.end() && shown.size() < 500; ++series) {
      std::vector<std::string> texts;
      for (const Member& member : std::views::reverse(*series)) texts.push_back(member.text);
      const std::string pattern = pattern_for(texts);
      shown += "\n  " + quote_some(texts, pattern.empty() ? 3 : 2) +
               (pattern.empty() ? "" : ": --pattern " + shell_word(pattern));
    }
    const bool are_ranks = all.back().front().name.has_rank;
    fail(ErrorKind::selection, "there are {} series of checkpoints in {}:{}\n  {}", all.size(),
         run_.label, shown,
         are_ranks
             ? "These look like the shares of several ranks, which must not be mixed. Average each "
               "rank's files apart, with --pattern"
             : "Choose one with --pattern, or list the checkpoints");
  }

  // Returns the typical name of a run that has no numbered series: the most common set of words. If
  // no two files have the same words, as with "alpha.pt" and "beta.pt", returns all the words, so
  // that no file counts as a stray.
  [[nodiscard]] Name usual_name() const {
    std::map<std::set<std::string>, size_t> counts;
    for (const Member& member : unnumbered_) ++counts[member.name.words];
    const auto& [words, count] =
        *std::ranges::max_element(counts, {}, [](const auto& item) { return item.second; });
    Name usual = {.words = words};
    for (const Member& member : unnumbered_) {
      if (count == 1) usual.words.insert(member.name.words.begin(), member.name.words.end());
      usual.identity.insert(member.name.identity.begin(), member.name.identity.end());
    }
    return usual;
  }

  // Throws if the unnumbered files are of several seeds, folds or ranks, since such files are not a
  // sequence of steps. --best may still rank seeds and folds by a metric.
  void check_one_identity() const {
    std::map<std::set<std::string>, Members> by_identity;
    for (const Member& member : unnumbered_) {
      const bool can_be_ranked = selection_.best && !member.name.has_rank;
      if (!member.name.identity.empty() && !can_be_ranked)
        by_identity[member.name.identity].push_back(member);
    }
    std::vector<Members> all;
    for (auto& [identity, members] : by_identity) all.push_back(std::move(members));
    if (all.size() > 1) refuse(all);
  }

  // Returns false for an unnumbered file that cannot be a checkpoint of a run, such as an average,
  // a base model or an optimizer's state. Words that the numbered checkpoints share are ignored:
  // beside "bert_base_epoch3.pt", "bert_base_final.pt" is not a base model.
  bool could_be_a_step(Member& member, const Members& numbered, bool is_alone) {
    cache_.open(member);
    Member own{.name = {.words = member.name.words}};
    if (!numbered.empty()) {
      std::erase_if(own.name.words, [&](const std::string& word) {
        return numbered.front().name.words.contains(word);
      });
    }
    if (member.facts.is_average || (!is_alone && has_word(own, {"ema", "swa"}))) {
      run_.pass_over(member, "earlier averages");
      return false;
    }
    if (!is_alone && is_starting_point(own)) {
      run_.pass_over(member, "what training started from");
      return false;
    }
    // Runs often keep a zip of their code, which must not be reported as a damaged checkpoint.
    if (member.name.suffix == ".zip" && !numbered.empty() && numbered.front().name.suffix != ".zip")
      return cache_.holds_weights(member);
    if (member.problem) return true;
    // A file such as optimizer.pt needs no mention.
    if (is_named_as_state(own)) return false;
    member.problem = cache_.damage_of(member);
    return member.problem || cache_.holds_weights(member);
  }

  void add_unnumbered(Members& kept) {
    const bool is_alone = kept.empty() && unnumbered_.size() == 1;
    Members possible;
    for (Member& member : unnumbered_) {
      if (could_be_a_step(member, kept, is_alone)) possible.push_back(std::move(member));
    }
    unnumbered_ = std::move(possible);
    if (unnumbered_.empty()) return;
    if (kept.empty()) check_one_identity();
    const Name usual = kept.empty() ? usual_name() : kept.front().name;
    for (Member& member : unnumbered_) {
      const bool belongs = std::ranges::includes(usual.words, member.name.words) &&
                           std::ranges::includes(usual.identity, member.name.identity);
      // A "best" file whose content is of the run's known framework belongs to the run, whatever
      // template the user named it by.
      const bool is_frameworks = run_.profile->is_known() && member.facts.profile == run_.profile &&
                                 member.name.says_best && member.name.identity.empty();
      (belongs || is_frameworks ? kept : run_.outsiders).push_back(std::move(member));
    }
  }

  Run& run_;
  const Selection& selection_;
  CheckpointCache& cache_;
  std::vector<Members> series_;  // The largest first.
  Members unnumbered_;
};

}  // namespace

void keep_one_series(Run& run, const Selection& selection, CheckpointCache& cache) {
  std::map<std::string, Members> by_folder;
  for (Member& member : run.members) by_folder[member.folder].push_back(std::move(member));
  run.members.clear();
  for (auto& [folder, candidates] : by_folder) {
    std::ranges::move(SeriesChooser(run, selection, cache).choose(std::move(candidates)),
                      std::back_inserter(run.members));
  }
  if (by_folder.size() < 2) return;
  run.doubts.add(
      Code::mixed_runs,
      "the inputs are from {} folders, such as {} and {}. They are put in order as one run, "
      "but may be several",
      by_folder.size(), quote(base_name(by_folder.begin()->first)),
      quote(base_name(by_folder.rbegin()->first)));
}

}  // namespace ckavg
