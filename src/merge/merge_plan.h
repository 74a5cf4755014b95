// Plans an output whose donor is a base model, and whose inputs are changes to that base.
//
// Each input first becomes a *variant*: the whole model that the input stands for, as values over
// its tensors and the base's. The method then combines the variants tensor by tensor. So adapters
// and whole models can be mixed, under any method. docs/merging.md has the rules.
#pragma once

#include <span>
#include <vector>

#include "plan/mixer.h"

namespace ckavg {

/// A model and an adapter to merge into it. One of the two may be null, and the base then stands in
/// for the model.
struct Ingredient {
  CheckpointPtr model;
  CheckpointPtr adapter;
};

/// `base` has a model. The plan refers to all the checkpoints, and must not outlive them.
Plan plan_merge(const Ingredient& base, std::span<const Ingredient> inputs, const Recipe& recipe,
                Mixer mixer);

}  // namespace ckavg
