// The first two steps of an average: choosing the checkpoints, and opening them.
#pragma once

#include <filesystem>
#include <vector>

#include "frameworks/facts.h"
#include "merge/merge_plan.h"
#include "model/checkpoint.h"
#include "recipe/recipe.h"
#include "select/selection.h"

namespace ckavg {

/// The recipe's fixed inputs if it has any, and otherwise what its selection takes from `paths`.
Choice choose_inputs(const std::vector<std::filesystem::path>& paths, const Recipe& recipe);

/// Puts the folder that wraps each checkpoint in its place, such as "step_100" for
/// "step_100/model.pt". Changes nothing unless every input has such a folder to itself.
Choice with_whole_trees(Choice choice);

/// Each vector has one element for each input, in the order of the sum.
struct OpenInputs {
  std::vector<CheckpointPtr> checkpoints;
  std::vector<Facts> facts;
  Choice choice;  ///< With the steps that the checkpoints store filled in.
  size_t donor = 0;

  /// With --base: the base, which is then the donor, and what each input is made of.
  Ingredient base;
  std::vector<Ingredient> ingredients;

  Diagnostics diagnostics;
};

/// Opens the donor whole, and the other inputs without their optimizers.
OpenInputs open_inputs(const Choice& choice, const Recipe& recipe);

/// The inputs' positions, oldest first, if they are checkpoints of one run. Otherwise empty.
std::vector<size_t> order_within_run(const OpenInputs& inputs);

/// Opens the other inputs again with their optimizers, which hold their master weights.
void reopen_with_optimizers(OpenInputs& inputs, const Recipe& recipe);

}  // namespace ckavg
