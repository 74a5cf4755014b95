// --running keeps one average of a whole run. Each step mixes the newest checkpoint into the
// previous average, and publishes the result like any other average of the ring. The averages are
// the only state, so a running average is as safe against kills as they are.
#pragma once

#include "ckavg/ring.h"
#include "commands/ring/ring_state.h"
#include "recipe/recipe.h"
#include "select/selection.h"

namespace ckavg {

/// Throws a usage error unless `running` is empty, "mean" or a decay.
void check_running(const std::string& running);

/// Throws if the folder's averages were made with a different --running, or a window in its place,
/// since a step would then prune them.
void check_same_kind(const RingState& state, const RingOptions& options);

/// What `continue_running` decided for one step.
struct RunningStep {
  std::string kind;    ///< For Tracked::running.
  std::string recipe;  ///< For Tracked::recipe.
  int64_t count = 1;   ///< How many checkpoints the new average includes.

  /// Set if an average already includes this checkpoint, as when a killed call is repeated.
  std::optional<Tracked> done;

  /// Averages that cannot be continued, and must not be pruned since nothing could rebuild them.
  std::vector<Location> to_spare;
};

/// Adds the previous average to `choice`, which must hold only the new checkpoint, and sets the
/// weights of the two in `recipe`.
RunningStep continue_running(const RingState& state, Position position, const std::string& running,
                             Choice& choice, Recipe& recipe);

}  // namespace ckavg
