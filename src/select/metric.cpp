#include "select/metric.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/metric_names.h"

namespace ckavg {
namespace {

using MemberPointers = std::vector<const Member*>;
using MetricNames = std::set<std::string>;

// Returns whether the user's `wanted` may refer to `metric`. For example, "loss" also matches the
// validation loss, whether that is spelled "val_loss", "eval/loss" or "loss-val".
bool could_mean(const std::string& wanted, const std::string& metric) {
  const std::string name = lowercase(metric);
  const std::string ending = lowercase(wanted);
  if (name == ending || name == ending + "-val") return true;
  if (name.size() <= ending.size() || !name.ends_with(ending)) return false;
  const size_t joint = name.size() - ending.size() - 1;
  return contains("_./-", name.substr(joint, 1)) &&
         is_one_of(name.substr(0, joint), {"eval", "val", "valid", "validation", "dev", "tune"});
}

// Returns the metrics that the trainer ranked by. Prefers metrics for which a checkpoint has a
// score, since an unscored checkpoint such as "last" may have been saved by any callback.
MetricNames monitored_by(const MemberPointers& members) {
  MetricNames scored;
  MetricNames all;
  for (const Member* member : members) {
    for (const std::string& metric : member->facts.monitored) {
      all.insert(metric);
      if (member->facts.metrics.contains(metric)) scored.insert(metric);
    }
  }
  return scored.empty() ? all : scored;
}

std::string resolve_metric(const Run& run, const MemberPointers& members, std::string wanted) {
  MetricNames known;
  for (const Member* member : members) {
    for (const auto& [name, value] : member->facts.metrics) known.insert(name);
  }
  MetricNames anywhere = run.other_metrics;
  anywhere.insert(known.begin(), known.end());
  if (anywhere.empty()) {
    fail(ErrorKind::selection,
         "the checkpoints in {} record no metric. Use --last N, name a log or a table of scores "
         "with --metrics-from, or let 'ckavg search' score them",
         run.label);
  }
  if (known.empty() && wanted.empty())
    ask_for_metric(fmt::format("nothing says which metric ranks the checkpoints in {}", run.label),
                   anywhere);
  if (wanted.empty()) {
    const MetricNames monitored = monitored_by(members);
    const MetricNames& choices = monitored.empty() ? known : monitored;
    if (choices.size() > 1) {
      ask_for_metric(fmt::format("the checkpoints in {} have several metrics", run.label), choices);
    }
    wanted = *choices.begin();
  }
  if (known.contains(wanted)) return wanted;
  MetricNames meant;
  std::ranges::copy_if(known, std::inserter(meant, meant.end()),
                       [&](const std::string& name) { return could_mean(wanted, name); });
  if (meant.size() == 1) return *meant.begin();
  if (meant.size() > 1)
    ask_for_metric(fmt::format("{} could be several metrics", quote(wanted)), meant);
  ask_for_metric(fmt::format("no checkpoint in {} has the metric {}", run.label, quote(wanted)),
                 anywhere);
}

std::optional<Direction> known_direction(const MemberPointers& members, const std::string& metric) {
  std::set<Direction> stored;
  for (const Member* member : members) {
    const auto found = member->facts.directions.find(metric);
    if (found != member->facts.directions.end()) stored.insert(found->second);
  }
  if (stored.empty()) return direction_by_name(metric);
  return stored.size() == 1 ? std::optional(*stored.begin()) : std::nullopt;
}

}  // namespace

void ask_for_metric(const std::string& reason, const MetricNames& choices) {
  fail(ErrorKind::selection, "{}. Choose one with --metric: {}", reason,
       quote_some({choices.begin(), choices.end()}, 12));
}

std::string only_monitored(const MemberPointers& members) {
  const MetricNames monitored = monitored_by(members);
  return monitored.size() == 1 ? *monitored.begin() : "";
}

std::optional<double> Ranking::merit(const Member& member) const {
  const auto found = member.facts.metrics.find(metric);
  if (found == member.facts.metrics.end() || !std::isfinite(found->second)) return std::nullopt;
  return direction == Direction::maximize ? found->second : -found->second;
}

Ranking find_ranking(const Run& run, const MemberPointers& members, const Selection& selection,
                     std::optional<Direction> fallback) {
  const std::string metric = resolve_metric(run, members, selection.metric);
  const bool is_by_name =
      !selection.direction && std::ranges::none_of(members, [&](const Member* member) {
        return member->facts.directions.contains(metric);
      });
  for (const auto direction : {selection.direction, known_direction(members, metric), fallback}) {
    if (direction) return {metric, *direction, is_by_name};
  }
  fail(ErrorKind::usage, "is a higher or a lower {} better? Add --maximize or --minimize",
       quote(metric));
}

bool has_metric(const Member& member, const std::string& wanted) {
  return std::ranges::any_of(member.facts.metrics, [&](const auto& metric) {
    return wanted.empty() || could_mean(wanted, metric.first);
  });
}

}  // namespace ckavg
