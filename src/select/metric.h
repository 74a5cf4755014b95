// Settles which metric is meant and which way is better, and never guesses at either.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "select/run.h"

namespace ckavg {

struct Ranking {
  std::string metric;
  Direction direction = Direction::minimize;

  /// The direction comes only from the metric's name.
  bool is_by_name = false;

  /// Higher is better. Empty if the member has no finite value.
  [[nodiscard]] std::optional<double> merit(const Member& member) const;
};

/// `fallback` is the direction where neither the selection, the run nor the metric's name gives
/// one.
Ranking find_ranking(const Run& run, const std::vector<const Member*>& members,
                     const Selection& selection, std::optional<Direction> fallback);

/// The metric that the run ranks by. Empty if it names none, or several.
std::string only_monitored(const std::vector<const Member*>& members);

[[noreturn]] void ask_for_metric(const std::string& reason, const std::set<std::string>& choices);

/// Whether it has a metric that `wanted` could mean or, if that is empty, any at all.
bool has_metric(const Member& member, const std::string& wanted);

}  // namespace ckavg
