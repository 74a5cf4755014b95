#include "select/selection.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/fail.h"
#include "base/order.h"
#include "base/pattern.h"
#include "base/text.h"
#include "select/account.h"
#include "store/store.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using MemberPointers = std::vector<const Member*>;

// Warns if a metric that is minimised because of its name is always negative. Some trainers keep
// the highest scores, so their users log the negated loss.
void check_sign(const MemberPointers& scored, const Ranking& ranking, Diagnostics& found) {
  const auto is_negative = [&](const Member* member) {
    return member->facts.metrics.at(ranking.metric) < 0;
  };
  if (!ranking.is_by_name || ranking.direction != Direction::minimize || scored.empty() ||
      !std::ranges::all_of(scored, is_negative)) {
    return;
  }
  found.add(Code::doubtful_score,
            "every {} is negative. If its sign was changed so that higher is better, the worst "
            "checkpoints are chosen. Say which is better with --maximize or --minimize",
            quote(ranking.metric));
}

void account_for_unscored(const Run& run, const MemberPointers& unscored, const Ranking& ranking,
                          Diagnostics& found) {
  std::vector<std::string> unknown;
  std::vector<std::string> unusable;  // A NaN shows that the checkpoint is not the best.
  for (const Member* member : unscored) {
    const bool is_unknown =
        run.scores_are_elsewhere && !member->facts.metrics.contains(ranking.metric);
    (is_unknown ? unknown : unusable).push_back(member->text);
    check_complete(member->path, *run.profile, found);
  }
  if (!unknown.empty()) {
    found.add(Code::no_score,
              "no {} was found for {}, which might be the best. If the newest has yet to be "
              "evaluated, try again later",
              quote(ranking.metric), quote_some(unknown, 5));
  }
  if (!unusable.empty()) {
    found.add(Code::passed_over, "passed over what has no usable {}: {}", quote(ranking.metric),
              quote_some(unusable, 5));
  }
}

// Returns the members that have a finite score, best first. Ties go to the newer member.
MemberPointers sorted_best_first(const Run& run, const MemberPointers& newest_first,
                                 const Ranking& ranking, Diagnostics& diagnostics) {
  MemberPointers scored;
  MemberPointers unscored;
  for (const Member* member : newest_first)
    (ranking.merit(*member) ? scored : unscored).push_back(member);
  std::ranges::stable_sort(scored, std::greater(),
                           [&](const Member* member) { return ranking.merit(*member); });
  diagnostics.add(Code::ranking, "ranked by {}, {} first", quote(ranking.metric),
                  ranking.direction == Direction::maximize ? "highest" : "lowest");
  check_sign(scored, ranking, diagnostics);
  account_for_unscored(run, unscored, ranking, diagnostics);
  return scored;
}

std::optional<InputScore> score_of(const Member& member, const std::optional<Ranking>& ranking) {
  if (!ranking || !ranking->merit(member)) return std::nullopt;
  const std::string& metric = ranking->metric;
  const double value = member.facts.metrics.at(metric);
  const auto named = member.name.metrics.find(metric);
  std::string source =
      named != member.name.metrics.end() && named->second == value ? "the name" : "the checkpoint";
  if (member.score_sources.contains(metric)) source = member.score_sources.at(metric);
  return InputScore{member.path, metric, value, source};
}

// Returns the members that the selection may take, newest first. A choice by metric alone may also
// take members whose position in the run is unknown.
MemberPointers eligible_members(const Run& run, const Selection& selection) {
  MemberPointers window;
  for (const Member& member : std::views::reverse(run.members)) {
    const bool is_too_old = selection.since && member.step < selection.since;
    if (!is_too_old && (!selection.until || member.step <= selection.until))
      window.push_back(&member);
  }
  const bool needs_order = !selection.best || selection.since || selection.until ||
                           selection.until_best || selection.min_gap > 0;
  const bool is_only_one = run.members.empty() && run.unplaced.size() == 1;
  for (const Member& member : run.unplaced) {
    if (is_only_one || (!needs_order && (!member.problem || run.members.empty())))
      window.push_back(&member);
  }
  if (!window.empty() || run.unplaced.empty() || !run.members.empty()) return window;
  for (const Member& member : run.unplaced) {
    if (member.problem) throw Error(*member.problem);
  }
  fail(ErrorKind::selection,
       "the checkpoints in {} cannot be put in order, as the step of {} is not known. Say where it "
       "is in the names with --pattern, or list the checkpoints",
       run.label, quote(run.unplaced.front().text));
}

MemberPointers take_spaced(const MemberPointers& preferred, std::optional<int64_t> count,
                           int64_t min_gap) {
  MemberPointers taken;
  for (const Member* member : preferred) {
    if (std::ssize(taken) == count) break;
    const auto too_near = [&](const Member* other) {
      const auto [low, high] = std::minmax({other->step.value_or(0), member->step.value_or(0)});
      // Unsigned, since the gap between two steps may not fit their own type.
      return std::cmp_less(static_cast<uint64_t>(high) - static_cast<uint64_t>(low), min_gap);
    };
    if (min_gap == 0 || std::ranges::none_of(taken, too_near)) taken.push_back(member);
  }
  return taken;
}

std::optional<int64_t> step_before(const Member& member, const Run& run) {
  if (!member.step) return std::nullopt;
  const auto later = std::ranges::lower_bound(run.members, member.step, {}, &Member::step);
  return later == run.members.begin() ? std::nullopt : std::prev(later)->step;
}

void check_enough(const Run& run, const Selection& selection, size_t found, Choice& choice) {
  const int64_t wanted = selection.last.value_or(selection.best.value_or(1));
  if (std::cmp_greater_equal(found, wanted)) return;
  const size_t total = run.members.size() + run.unopened + run.unplaced.size();
  std::string shortfall =
      fmt::format("{} wanted, but only {} of the {} in {} can be chosen",
                  count_of(static_cast<uint64_t>(wanted), "checkpoint"), found, total, run.label);
  if (found == total) {
    shortfall =
        fmt::format("{} wanted, but there are {} in {}",
                    count_of(static_cast<uint64_t>(wanted), "checkpoint"), found, run.label);
  }
  if (found > 0 && selection.allow_fewer) {
    choice.diagnostics.add(Code::fewer_allowed, "{}", shortfall);
  } else {
    for (const Diagnostic& reason : choice.diagnostics) shortfall += "\n  " + reason.message;
    fail(ErrorKind::selection, "{}\n  {}", shortfall,
         found > 0 ? "Ask for fewer, or add --allow-fewer"
                   : "If the names have a scheme of their own, give it with --pattern");
  }
}

}  // namespace

Choice Choice::listed(const std::vector<fs::path>& paths) {
  Choice choice{.is_listed = true};
  for (const fs::path& path : paths)
    choice.inputs.push_back({as_input(path), choice.inputs.size(), {}});
  return choice;
}

Choice Choice::newest_first(const std::vector<fs::path>& paths) {
  Choice choice = listed(paths);
  std::ranges::reverse(choice.inputs);
  return choice;
}

bool selects(const Selection& selection) {
  return selection.last || selection.best || selection.until || selection.until_best ||
         selection.since || selection.per_run || selection.min_gap != 0 ||
         !selection.pattern.empty();
}

void check_selection(const Selection& selection) {
  if (selection.last && selection.best) fail(ErrorKind::usage, "give either --last or --best");
  if (const int64_t count = selection.last.value_or(selection.best.value_or(1)); count < 1) {
    fail(ErrorKind::usage, "the number of checkpoints must be 1 or more, not {}", count);
  }
  if (selection.until && selection.since > selection.until) {
    fail(ErrorKind::usage, "--since is after --until, so nothing could be chosen");
  }
  if (selection.min_gap < 0) fail(ErrorKind::usage, "--min-gap must be 0 or more");
  if (!selection.best && !selection.until_best &&
      (!selection.metric.empty() || selection.direction)) {
    fail(ErrorKind::usage, "--metric, --maximize and --minimize go with --best or --until best");
  }
  if (!uses_metric(selection) && !selection.metrics_from.empty())
    fail(ErrorKind::usage, "--metrics-from goes with --best or --until best");
  if (selection.pattern.empty()) return;
  if (Pattern(selection.pattern).group_count() != 1) {
    fail(ErrorKind::usage,
         "--pattern needs exactly one group, for the step, as in 'run_(\\d+)\\.pt'");
  }
}

Choice choose(const std::vector<fs::path>& inputs, const Selection& selection,
              std::optional<Direction> fallback) {
  if (inputs.empty()) fail(ErrorKind::usage, "no inputs are named");
  if (!selects(selection)) return Choice::listed(inputs);
  if (selection.per_run) return choose_per_run(inputs, selection, fallback);
  CheckpointCache cache;
  return choose_from(scan_run(inputs, selection, cache), selection, cache, fallback);
}

Choice choose_per_run(const std::vector<fs::path>& runs, const Selection& selection,
                      std::optional<Direction> fallback) {
  Choice all{.is_per_run = true};
  std::vector<size_t> places;  // Each input's index within its own run's choice.
  for (size_t run = 0; run < runs.size(); ++run) {
    CheckpointCache cache;
    const Run found = scan_run({runs[run]}, selection, cache);
    const Choice own = choose_from(found, selection, cache, fallback);
    const size_t older = all.inputs.size();
    for (Choice::Input input : own.inputs) {
      input.rank += older;
      input.run = run;
      places.push_back(all.inputs.size() - older);
      all.inputs.push_back(std::move(input));
    }
    const auto add_labelled = [&](const Diagnostics& from, Diagnostics& to) {
      for (Diagnostic diagnostic : from) {
        diagnostic.message.insert(0, fmt::format("in {}: ", quote(as_input(runs[run]).native())));
        to.add(diagnostic);
      }
    };
    add_labelled(own.diagnostics, all.diagnostics);
    add_labelled(own.doubts, all.doubts);
  }
  const std::vector<Choice::Input> by_run = std::exchange(all.inputs, {});
  for (const size_t i : order_by(places.size(), [&](size_t j) { return places[j]; })) {
    all.inputs.push_back(by_run[i]);
  }
  return all;
}

Choice choose_from(const Run& run, const Selection& selection, CheckpointCache& cache,
                   std::optional<Direction> fallback) {
  Choice choice{.diagnostics = run.findings(), .doubts = run.doubts, .run = run.folder};
  const MemberPointers newest_first = eligible_members(run, selection);
  std::map<const Member*, size_t> ages;
  for (const Member* member : newest_first) ages.emplace(member, ages.size());

  MemberPointers preferred = newest_first;
  std::optional<Ranking> ranking;
  if (!newest_first.empty() && uses_metric(selection)) {
    for (const Member* member : newest_first) {
      // An unreadable checkpoint might be the best, so skipping it could silently change the
      // result.
      if (member->problem) throw Error(*member->problem);
    }
    ranking = find_ranking(run, newest_first, selection, fallback);
    const MemberPointers ranked =
        sorted_best_first(run, newest_first, *ranking, choice.diagnostics);
    if (selection.best) preferred = ranked;
    std::erase_if(preferred, [&](const Member* member) {
      return selection.until_best && (ranked.empty() || ages[member] < ages[ranked.front()]);
    });
  }
  const MemberPointers chosen =
      take_spaced(preferred, selection.last ? selection.last : selection.best, selection.min_gap);
  if (!chosen.empty()) {
    choice.diagnostics.add(
        account_for_run(run, chosen, selection, selection.best ? ranking : std::nullopt, cache));
  }
  check_enough(run, selection, chosen.size(), choice);

  std::map<size_t, size_t, std::greater<>> ranks;  // By age, so the oldest comes first.
  for (const Member* member : chosen) ranks[ages[member]] = 0;
  for (size_t rank = 0; auto& item : ranks) item.second = rank++;
  for (const Member* member : chosen) {
    choice.inputs.push_back({.path = member->path,
                             .rank = ranks[ages[member]],
                             .step = member->step,
                             .step_before = step_before(*member, run),
                             .tree = member->tree,
                             .score = score_of(*member, ranking)});
    if (member->step || chosen.size() == 1) continue;
    choice.doubts.add(Code::uncertain_order,
                      "nothing says how old {} is, so it is weighed as the oldest",
                      quote(member->text));
  }
  return choice;
}

}  // namespace ckavg
