#pragma once

#include "commands/ring/checkpoint_on_disk.h"
#include "commands/ring/ring_state.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Throws if `arrival` seems to be of another model than the ring's. Each would take the other for
/// a resumed run, and prune its checkpoints.
void check_one_model(const RingState& state, CheckpointOnDisk& arrival, Position position,
                     const Recipe& recipe);

}  // namespace ckavg
