// Warns if the inputs' configs differ. Weights of one shape can still belong to different models: a
// config may set another activation, another base for the rotary embedding, or another base model
// for an adapter. The output has only the config of the donor (the input that supplies all that is
// not averaged), so whole configs are compared, except for keys known to be harmless.
#pragma once

#include <filesystem>

#include "base/diagnostics.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Compares the config files that exist in both the donor's folder `own` and the folder `others`.
/// `donor` and `other` are used only in messages.
Diagnostics compare_config_files(const std::filesystem::path& own,
                                 const std::filesystem::path& others, const Checkpoint& donor,
                                 const Checkpoint& other);

/// Compares the configs that two checkpoints store.
Diagnostics compare_stored_configs(const Checkpoint& donor, const Checkpoint& other);

}  // namespace ckavg
