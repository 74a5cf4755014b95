// Identifies which of a checkpoint's tensors are the model, and which are bookkeeping.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frameworks/profile.h"

namespace ckavg {

/// Returns the tensors under `keys` or, if `keys` is empty, the model's tensors. Throws if there
/// are none, or if several sets could be the model.
Weights find_weights(const Checkpoint& checkpoint, const std::vector<std::string>& keys);

/// Returns the model's tensors, or no tensors where `find_weights` would throw to ask for a key.
Weights find_evident_model(const Checkpoint& checkpoint);

/// Throws the error that asks which of these sets of weights is meant.
[[noreturn]] void ask_for_key(const std::vector<std::string>& keys);

/// Returns the weights that the framework's loader reads: the copy under `Profile::preferred_key`
/// if present, or else the model.
Weights find_loaded_weights(const Checkpoint& checkpoint);

using EntriesByName = std::map<std::string, const Entry*>;

/// Returns the tensors that a loader reads or, if that is ambiguous, every tensor that could be a
/// weight.
EntriesByName weights_by_name(const Checkpoint& checkpoint);

/// Whether a floating tensor outside the model is the state of a scheduler, a log of losses or the
/// like.
bool is_bookkeeping(const Entry& entry, const Profile& profile);

}  // namespace ckavg
