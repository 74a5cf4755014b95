// Settles which metric is meant and which way is better, and never guesses at either.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "select/run.h"

namespace ckavg {

struct Ranking {
  std::string metric;
  Direction direction = Direction::minimize;

  /// Higher is better. Empty if the member has no finite value.
  [[nodiscard]] std::optional<double> merit(const Member& member) const;
};

/// `fallback` is the direction where neither the selection, the run nor the metric's name gives
/// one.
Ranking find_ranking(const Run& run, const std::vector<const Member*>& members,
                     const Selection& selection, std::optional<Direction> fallback);

/// Whether it has a metric that `wanted` could mean or, if that is empty, any at all.
bool has_metric(const Member& member, const std::string& wanted);

}  // namespace ckavg
