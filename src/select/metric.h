// Decides which metric ranks the checkpoints, and whether higher or lower is better. If either is
// ambiguous, throws instead of guessing.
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

  /// True if neither the user nor the checkpoints gave the direction, so that it was inferred from
  /// the metric's name or is the caller's fallback.
  bool is_by_name = false;

  /// Returns the member's score, signed so that higher is better. Empty if it has no finite score.
  [[nodiscard]] std::optional<double> merit(const Member& member) const;
};

/// Returns the metric and direction to rank `members` by. `fallback` is used if neither the
/// selection, the checkpoints nor the metric's name determines the direction.
Ranking find_ranking(const Run& run, const std::vector<const Member*>& members,
                     const Selection& selection, std::optional<Direction> fallback);

/// Returns the metric that the trainer ranked `members` by. Empty if they name none, or several.
std::string only_monitored(const std::vector<const Member*>& members);

/// Throws an error that gives `reason`, and asks the user to pick one of `choices` with --metric.
[[noreturn]] void ask_for_metric(const std::string& reason, const std::set<std::string>& choices);

/// Returns whether `member` has a metric that `wanted` could mean or, if `wanted` is empty, any
/// metric.
bool has_metric(const Member& member, const std::string& wanted);

}  // namespace ckavg
