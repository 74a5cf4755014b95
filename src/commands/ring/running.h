// --running keeps one average of a whole run. Each step mixes the newest checkpoint into the
// average before it, and publishes that as any other. So the averages are the only state, and what
// keeps those safe against kills keeps this safe too.
#pragma once

#include "ckavg/ring.h"
#include "commands/ring/ring_state.h"
#include "recipe/recipe.h"
#include "select/selection.h"

namespace ckavg {

/// Throws a usage error unless `running` is empty, "mean" or a decay.
void check_running(const std::string& running);

/// Throws if the averages so far are of another kind, since a step would then prune them.
void check_same_kind(const RingState& state, const RingOptions& options);

struct RunningStep {
  std::string kind;    ///< For Tracked::running.
  std::string recipe;  ///< For Tracked::recipe.
  int64_t count = 1;   ///< How many checkpoints the new average is of.

  /// The average that has this checkpoint in it already, as when a killed call is made again.
  std::optional<Tracked> done;

  /// Averages that cannot be continued, and must not be pruned since nothing could rebuild them.
  std::vector<Location> to_spare;
};

/// Adds the average so far to a `choice` of one checkpoint, and gives `recipe` the weights of the
/// two.
RunningStep continue_running(const RingState& state, Position position, const std::string& running,
                             Choice& choice, Recipe& recipe);

}  // namespace ckavg
