#include "select/scores.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/metric_names.h"
#include "select/logged_scores.h"
#include "select/metric.h"
#include "select/notes_beside.h"
#include "store/files.h"

namespace ckavg {
namespace {

using ScoresByMetric = std::map<std::string, FoundScores>;

std::vector<Member*> members_of(Run& run) {
  std::vector<Member*> members;
  for (std::vector<Member>* list : {&run.unplaced, &run.members}) {
    for (Member& member : *list) members.push_back(&member);
  }
  return members;
}

void assign_scores(std::span<Member* const> members, const std::string& metric,
                   const FoundScores& scores) {
  for (Member* member : members) {
    const auto score = scores.find(member);
    if (score == scores.end()) continue;
    if (member->facts.metrics.emplace(metric, score->second.value).second)
      member->score_sources[metric] = score->second.source;
  }
}

ScoresByMetric stored_numbers(std::span<Member* const> members) {
  ScoresByMetric found;
  for (const Member* member : members) {
    for (const auto& [key, value] : member->facts.numbers)
      found[key][member] = {value, fmt::format("{} in the checkpoint", quote(key))};
    for (const auto& [label, value] : member->name.other_fractions)
      found[label].emplace(member, FoundScore{value, "the name"});
  }
  return found;
}

// Removes the numbers that cannot rank checkpoints, unless `wanted` names them exactly: settings,
// which have one value throughout, and best-so-far values such as "best_loss".
void keep_what_could_rank(ScoresByMetric& found, const std::string& wanted) {
  std::erase_if(found, [&](const auto& item) {
    const auto& [name, scores] = item;
    const auto differs = [&](const auto& score) {
      return score.second.value != scores.begin()->second.value;
    };
    return scores.empty() ||
           (name != wanted && (names_best_so_far(name) ||
                               (scores.size() > 1 && std::ranges::none_of(scores, differs))));
  });
}

class ScoreFinder {
 public:
  ScoreFinder(Run& run, const Selection& selection)
      : run_(run), selection_(selection), members_(members_of(run)), wanted_(selection.metric) {}

  void run() && {
    if (!selection_.metrics_from.empty()) return from_named_log();
    const std::vector<const Member*> all(members_.begin(), members_.end());
    if (wanted_.empty()) wanted_ = only_monitored(all);
    const auto has_it = [&](const Member* member) { return has_metric(*member, wanted_); };
    if (std::ranges::any_of(members_, has_it)) return fill_in_from_logs();

    if (wanted_.empty() && selection_.direction && take_unlabelled()) return;
    if (take_numbers(stored_numbers(members_))) return;
    run_.scores_are_elsewhere = true;
    if (take_numbers(read_notes_beside(members_))) return;
    if (take_logged(read_logged_scores(run_, members_, wanted_, {}))) return;
    if (!take_unlabelled() || wanted_.empty()) return;
    run_.diagnostics.add(
        Code::doubtful_score,
        "no metric is called {}, so the number that has no label in the checkpoints' "
        "names is taken for it",
        quote(wanted_));
  }

 private:
  // Returns the elements of `names` that best match the wanted metric, or none if nothing matches.
  // Throws if several match equally well, unless they are spellings of one metric.
  [[nodiscard]] std::vector<std::string> choose(const std::set<std::string>& names,
                                                bool takes_any_name = false) const {
    std::map<int, std::vector<std::string>> by_closeness;
    for (const std::string& name : names) {
      std::optional<int> closeness;
      if (!wanted_.empty()) {
        closeness = closeness_of_metric(wanted_, name);
      } else if (names_metric(name) || takes_any_name) {
        closeness = names_metric(name) && is_held_out_metric(name) ? 0 : names_metric(name) ? 1 : 2;
      }
      if (closeness) by_closeness[*closeness].push_back(name);
    }
    if (by_closeness.empty()) return {};
    const std::vector<std::string>& closest = by_closeness.begin()->second;
    const auto is_other = [&](const std::string& name) {
      return !are_one_metric(name, closest[0]);
    };
    if (std::ranges::none_of(closest, is_other)) return closest;
    ask_for_metric(wanted_.empty()
                       ? fmt::format("the checkpoints in {} have several metrics", run_.label)
                       : fmt::format("{} could be several metrics", quote(wanted_)),
                   {closest.begin(), closest.end()});
  }

  void take(const std::string& name, const FoundScores& scores) {
    const std::string& metric = wanted_.empty() ? name : wanted_;
    assign_scores(members_, metric, scores);
    if (names_best_so_far(name)) {
      run_.diagnostics.add(
          Code::doubtful_score,
          "{} is named as the record so far, which may be an earlier checkpoint's score",
          quote(name));
    }
    for (Member* member : members_) member->facts.monitored = {metric};
  }

  bool take_numbers(ScoresByMetric found) {
    keep_what_could_rank(found, wanted_);
    std::set<std::string> names;
    for (const auto& [name, scores] : found) {
      names.insert(name);
      if (names_metric(name)) run_.other_metrics.insert(name);
    }
    const std::vector<std::string> chosen = choose(names);
    if (!chosen.empty()) take(chosen.front(), found[chosen.front()]);
    return !chosen.empty();
  }

  bool take_logged(const ScoresInLogs& logged, bool takes_any_name = false) {
    run_.other_metrics.insert(logged.metrics.begin(), logged.metrics.end());
    std::set<std::string> names;
    for (const auto& [name, scores] : logged.by_metric) names.insert(name);
    for (const auto& [name, objection] : logged.objections) names.insert(name);
    std::vector<std::string> chosen = choose(names, takes_any_name);
    if (chosen.empty()) return false;
    const std::string name = std::ranges::max(chosen, {}, [&](const std::string& spelling) {
      return logged.objections.contains(spelling) ? 0 : logged.by_metric.at(spelling).size();
    });
    if (logged.objections.contains(name))
      fail(ErrorKind::selection, "{}", logged.objections.at(name));
    take(name, logged.by_metric.at(name));
    run_.diagnostics.add(logged.diagnostics);
    if (logged.doubts.contains(name)) run_.diagnostics.add(logged.doubts.at(name));
    return true;
  }

  bool take_unlabelled() {
    FoundScores scores;
    for (const Member* member : members_) {
      if (member->name.unlabelled_score)
        scores[member] = {*member->name.unlabelled_score, "the name"};
    }
    if (!scores.empty()) take("score", scores);
    return !scores.empty();
  }

  void from_named_log() {
    const std::filesystem::path place = as_input(selection_.metrics_from);
    const ScoresInLogs logged = read_logged_scores(run_, members_, wanted_, place);
    for (Member* member : members_) member->facts.metrics.clear();
    const std::string monitored = only_monitored({members_.begin(), members_.end()});
    if (wanted_.empty() && logged.by_metric.contains(monitored)) wanted_ = monitored;
    run_.scores_are_elsewhere = true;
    if (take_logged(logged, true)) return;
    if (!logged.metrics.empty()) {
      ask_for_metric(fmt::format("{} has no metric {}", quote(place.native()), quote(wanted_)),
                     logged.metrics);
    }
    fail(ErrorKind::selection,
         "{} has no scores for the checkpoints in {}. A table needs a header, a column of their "
         "names, steps or epochs, and a column of numbers",
         quote(place.native()), run_.label);
  }

  // Fills in missing scores from the logs, if the logged and stored scores agree wherever both
  // exist. A trainer may store the score in only some checkpoints, such as the best few.
  void fill_in_from_logs() {
    std::set<std::string> stored;
    for (const Member* member : members_) {
      for (const auto& [name, value] : member->facts.metrics) stored.insert(name);
    }
    if (wanted_.empty() && stored.size() == 1) wanted_ = *stored.begin();
    const auto lacks_it = [&](const Member* member) {
      return member->step && !member->facts.metrics.contains(wanted_);
    };
    if (!stored.contains(wanted_) || std::ranges::none_of(members_, lacks_it)) return;
    ScoresInLogs logged = read_logged_scores(run_, members_, wanted_, {});
    if (logged.objections.contains(wanted_) || logged.doubts.contains(wanted_)) return;
    size_t agreeing = 0;
    for (const auto& [member, score] : logged.by_metric[wanted_]) {
      const auto own = member->facts.metrics.find(wanted_);
      if (own == member->facts.metrics.end()) continue;
      if (!agree_as_scores(own->second, score.value)) return;
      ++agreeing;
    }
    if (agreeing > 0) assign_scores(members_, wanted_, logged.by_metric[wanted_]);
  }

  Run& run_;
  const Selection& selection_;
  std::vector<Member*> members_;
  std::string wanted_;
};

}  // namespace

void add_scores(Run& run, const Selection& selection) {
  if (!run.members.empty() || !run.unplaced.empty()) ScoreFinder(run, selection).run();
}

void add_all_scores(Run& run, const std::filesystem::path& metrics_from) {
  const std::vector<Member*> members = members_of(run);
  const auto is_scored = [](const Member* member) { return !member->facts.metrics.empty(); };
  if (!metrics_from.empty()) {
    for (Member* member : members) member->facts.metrics.clear();
  } else if (run.profile->is_known() && std::ranges::any_of(members, is_scored)) {
    return;
  } else {
    for (ScoresByMetric found : {stored_numbers(members), read_notes_beside(members)}) {
      keep_what_could_rank(found, "");
      for (const auto& [name, scores] : found) {
        const auto is_known = [&](const Member* member) { return has_metric(*member, name); };
        if (names_metric(name) && !contains(name, "metrics/") &&
            std::ranges::none_of(members, is_known))
          assign_scores(members, name, scores);
      }
    }
  }
  const ScoresInLogs logged = read_logged_scores(run, members, "", metrics_from);
  for (const auto& [name, scores] : logged.by_metric) {
    if (!logged.objections.contains(name)) assign_scores(members, name, scores);
  }
  for (const auto& [name, objection] : logged.objections)
    run.diagnostics.add(Code::passed_over, "{}", objection);
}

}  // namespace ckavg
