// Plans a merge into a base model. The inputs are changes to the base, and the base is the donor:
// it supplies everything that is not merged.
//
// Each input first becomes a *variant*: the whole model that the input stands for, as expressions
// over the input's tensors and the base's. The method then combines the variants tensor by tensor.
// So adapters and whole models can be mixed, under any method. docs/merging.md has the rules.
#pragma once

#include <span>
#include <vector>

#include "plan/mixer.h"

namespace ckavg {

/// A model, and an adapter to merge into that model. Either may be null, but not both. If `model`
/// is null, the adapter applies to the base.
struct Ingredient {
  CheckpointPtr model;
  CheckpointPtr adapter;
};

/// `base.model` must not be null. The plan refers to all the checkpoints, and must not outlive
/// them.
Plan plan_merge(const Ingredient& base, std::span<const Ingredient> inputs, const Recipe& recipe,
                Mixer mixer);

}  // namespace ckavg
