#pragma once

#include "commands/ring/checkpoint_on_disk.h"
#include "commands/ring/ring_state.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Throws if the new checkpoint `arrival` seems to be of a different model from the ring's
/// checkpoints. If two models shared a ring, each would look like a resumed training of the other,
/// and cause the other's checkpoints to be pruned.
void check_one_model(const RingState& state, CheckpointOnDisk& arrival, Position position,
                     const Recipe& recipe);

}  // namespace ckavg
