// Weights of one shape can still belong to different models: a config may give another activation,
// another base for the rotary embedding, or another model for an adapter to go with. The output has
// only the donor's config, so whole configs are compared, less the keys that are known to be
// harmless.
#pragma once

#include <filesystem>

#include "base/diagnostics.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Compares the config files that two folders both have. `donor` and `other` are for the messages.
Diagnostics compare_config_files(const std::filesystem::path& own,
                                 const std::filesystem::path& others, const Checkpoint& donor,
                                 const Checkpoint& other);

/// Compares the configs that two checkpoints store.
Diagnostics compare_stored_configs(const Checkpoint& donor, const Checkpoint& other);

}  // namespace ckavg
