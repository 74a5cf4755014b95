// JAX's two formats. Both hold a tree of arrays, which pytree.h divides into sets.
#pragma once

#include "formats/driver.h"

namespace ckavg::jax {

/// A step of Orbax's CheckpointManager, with a subfolder for each item, or one item by itself.
extern const Driver kOrbax;

/// One MessagePack file, as flax.serialization writes it.
extern const Driver kFlax;

/// Orbax writes this file last. Where it cannot rename folders, nothing else marks a finished save.
constexpr const char* kCommitFile = "commit_success.txt";

/// Has the time at which Orbax finished a save, and the handler of each item.
constexpr const char* kStepFile = "_CHECKPOINT_METADATA";

}  // namespace ckavg::jax
