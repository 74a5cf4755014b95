#include "select/selection.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "io/input_file.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

using Members = std::vector<const Member*>;

// What the run calls the metric that the user means, or the one that it ranks by itself.
std::string resolve_metric(const Run& run, const std::string& wanted) {
  std::set<std::string> known;
  std::string meant = wanted;
  for (const Member& member : run.members) {
    for (const auto& [name, value] : member.facts.metrics) known.insert(name);
    if (wanted.empty() && !member.facts.monitored.empty()) meant = member.facts.monitored;
  }
  if (meant.empty() && known.size() == 1) return *known.begin();
  for (const char* prefix : {"", "eval_", "val_", "valid_", "valid.", "val/", "tune_"}) {
    if (!meant.empty() && known.contains(prefix + meant)) return prefix + meant;
  }
  if (known.empty()) {
    fail(ErrorKind::selection,
         "the checkpoints in {} record no metric. Use --last N, or let 'ckavg search' score them",
         run.label);
  }
  fail(ErrorKind::selection, "{}. Choose one with --metric: {}",
       meant.empty()
           ? fmt::format("the checkpoints in {} have several metrics", run.label)
           : fmt::format("no checkpoint in {} has the metric {}", run.label, quote(meant)),
       quote_some({known.begin(), known.end()}, 12));
}

Direction resolve_direction(const Run& run, const std::string& metric, const Selection& selection) {
  if (selection.direction) return *selection.direction;
  std::optional<Direction> direction = direction_by_name(metric);
  for (const Member& member : run.members) {
    if (member.facts.monitored == metric && member.facts.direction) {
      direction = member.facts.direction;
    }
  }
  if (direction) return *direction;
  fail(ErrorKind::usage, "is a higher or a lower {} better? Add --maximize or --minimize",
       quote(metric));
}

// Those of `newest_first` that have the metric, best first. Of equals, the newer comes first.
Members by_metric(const Run& run, const Members& newest_first, const Selection& selection,
                  Diagnostics& diagnostics) {
  for (const Member* member : newest_first) {
    // It might have been the best, so passing over it could change the result unseen.
    if (member->problem) throw Error(*member->problem);
  }
  const std::string metric = resolve_metric(run, selection.metric);
  const bool maximize = resolve_direction(run, metric, selection) == Direction::maximize;
  Members scored;
  std::vector<std::string> unscored;
  for (const Member* member : newest_first) {
    const auto found = member->facts.metrics.find(metric);
    if (found != member->facts.metrics.end() && std::isfinite(found->second)) {
      scored.push_back(member);
    } else {
      unscored.push_back(base_name(member->path));
    }
  }
  std::ranges::stable_sort(scored, {}, [&](const Member* member) {
    return member->facts.metrics.at(metric) * (maximize ? -1 : 1);
  });
  diagnostics.add(Code::ranking, "ranked by {}, {} first", quote(metric),
                  maximize ? "highest" : "lowest");
  if (!unscored.empty()) {
    diagnostics.add(Code::passed_over, "passed over what has no usable {}: {}", quote(metric),
                    quote_some(unscored, 5));
  }
  return scored;
}

Members take_spaced(const Members& preferred, std::optional<int64_t> count, int64_t min_gap) {
  Members taken;
  for (const Member* member : preferred) {
    if (std::ssize(taken) == count) break;
    const auto too_near = [&](const Member* other) {
      return std::abs(static_cast<long double>(other->step) - member->step) < min_gap;
    };
    if (min_gap == 0 || std::ranges::none_of(taken, too_near)) taken.push_back(member);
  }
  return taken;
}

void check_enough(const Run& run, const Selection& selection, size_t found, Choice& choice) {
  const int64_t wanted = selection.last.value_or(selection.best.value_or(1));
  if (std::cmp_greater_equal(found, wanted)) return;
  std::string shortfall = fmt::format("{} wanted, but only {} of the {} in {} can be chosen",
                                      count_of(static_cast<uint64_t>(wanted), "checkpoint"), found,
                                      run.members.size(), run.label);
  if (found == run.members.size()) {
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
  Choice choice;
  for (const fs::path& path : paths) choice.inputs.push_back({path, choice.inputs.size(), {}});
  return choice;
}

Choice Choice::newest_first(const std::vector<fs::path>& paths) {
  Choice choice = listed(paths);
  std::ranges::reverse(choice.inputs);
  return choice;
}

bool selects(const Selection& selection) {
  return selection.last || selection.best || selection.until || selection.until_best ||
         selection.min_gap != 0 || !selection.pattern.empty();
}

void check_selection(const Selection& selection) {
  if (selection.last && selection.best) fail(ErrorKind::usage, "give either --last or --best");
  if (const int64_t count = selection.last.value_or(selection.best.value_or(1)); count < 1) {
    fail(ErrorKind::usage, "the number of checkpoints must be 1 or more, not {}", count);
  }
  if (selection.min_gap < 0) fail(ErrorKind::usage, "--min-gap must be 0 or more");
  if (!selection.best && !selection.until_best &&
      (!selection.metric.empty() || selection.direction)) {
    fail(ErrorKind::usage, "--metric, --maximize and --minimize go with --best or --until best");
  }
  if (selection.pattern.empty()) return;
  if (Pattern(selection.pattern).group_count() != 1) {
    fail(ErrorKind::usage,
         "--pattern needs exactly one group, for the step, as in 'run_(\\d+)\\.pt'");
  }
}

Choice choose(const std::vector<fs::path>& inputs, const Selection& selection) {
  if (inputs.empty()) fail(ErrorKind::usage, "no inputs are named");
  if (!selects(selection)) return Choice::listed(inputs);
  return choose_from(scan_run(inputs, selection.pattern), selection);
}

Choice choose_from(const Run& run, const Selection& selection) {
  Choice choice{.diagnostics = run.diagnostics};
  Members window;
  for (const Member& member : run.members) {
    if (!selection.until || member.step <= *selection.until) window.push_back(&member);
  }
  std::ranges::reverse(window);
  if (!window.empty() && (selection.best || selection.until_best)) {
    const Members ranked = by_metric(run, window, selection, choice.diagnostics);
    const Member* best = ranked.empty() ? nullptr : ranked.front();
    if (selection.best) window = ranked;
    // Members lie in order of age, so their addresses compare as their steps do.
    if (selection.until_best) {
      std::erase_if(window, [&](const Member* member) { return best == nullptr || member > best; });
    }
  }
  const Members chosen =
      take_spaced(window, selection.last ? selection.last : selection.best, selection.min_gap);
  check_enough(run, selection, chosen.size(), choice);

  Members by_age = chosen;
  std::ranges::sort(by_age);
  for (const Member* member : chosen) {
    const auto rank =
        static_cast<size_t>(std::ranges::lower_bound(by_age, member) - by_age.begin());
    choice.inputs.push_back({member->path, rank, member->step});
  }
  return choice;
}

}  // namespace ckavg
