// Samples the values of a "slot" to tell what the slot holds. A slot is a list of tensors in the
// shapes of a model's parameters, which may be an optimizer's moments or another copy of the
// weights.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

struct SlotEvidence {
  bool is_copy = false;           ///< Some tensor is close to a parameter, as an EMA's is.
  bool is_small = false;          ///< The tensors are far smaller than the parameters.
  bool is_second_moment = false;  ///< No element is negative, although weights would have some.
};

/// Samples the slot, which is a list of indexes into `entries`. `parameters` lists, for each shape
/// in the slot, the other entries of that shape. Returns nullopt if the slot has no matrix, since
/// the variances of a norm layer look just like second moments.
std::optional<SlotEvidence> examine_slot(std::span<const Entry> entries,
                                         const std::vector<size_t>& slot,
                                         const std::map<Shape, std::vector<size_t>>& parameters);

}  // namespace ckavg
