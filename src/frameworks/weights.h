// Tells which of a checkpoint's tensors are the model, and what the others are.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frameworks/profile.h"

namespace ckavg {

/// The tensors under `keys` or, with no keys, the model's. It is an error if there are none, or no
/// telling which.
Weights find_weights(const Checkpoint& checkpoint, const std::vector<std::string>& keys);

/// The model, or no tensors where `find_weights` would throw for want of a key.
Weights find_evident_model(const Checkpoint& checkpoint);

/// Throws the error that asks which of these sets of weights is meant.
[[noreturn]] void ask_for_key(const std::vector<std::string>& keys);

/// What the framework's loader reads: the copy that it prefers if there is one, or else the model.
Weights find_loaded_weights(const Checkpoint& checkpoint);

using EntriesByName = std::map<std::string, const Entry*>;

/// The tensors that a loader reads or, if there is no telling which those are, all that could be.
EntriesByName weights_by_name(const Checkpoint& checkpoint);

/// Whether a floating tensor outside the model is the state of a scheduler, a log of losses or the
/// like.
bool is_bookkeeping(const Entry& entry, const Profile& profile);

}  // namespace ckavg
