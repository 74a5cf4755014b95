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

/// Returns the recipe's fixed inputs (--inputs-from) if there are any, and otherwise the
/// checkpoints that the recipe's selection takes from `paths`.
Choice choose_inputs(const std::vector<std::filesystem::path>& paths, const Recipe& recipe);

/// Replaces each input by the folder that wraps it, such as "step_100" for "step_100/model.pt".
/// Changes nothing unless every input has such a folder to itself.
Choice with_whole_trees(Choice choice);

/// The opened inputs of an average. Each vector has one element for each input, in the order in
/// which the inputs are summed.
struct OpenInputs {
  std::vector<CheckpointPtr> checkpoints;
  std::vector<Facts> facts;  ///< Each input's framework, step and metrics.
  Choice choice;             ///< Missing steps are filled in from the opened checkpoints.
  size_t donor = 0;  ///< The index of the input that supplies everything that is not averaged.

  /// Only with --base: the base, which then acts as the donor, and each input's model and adapter.
  Ingredient base;
  std::vector<Ingredient> ingredients;

  Diagnostics diagnostics;
};

/// Opens the donor whole, and the other inputs without their optimizers.
OpenInputs open_inputs(const Choice& choice, const Recipe& recipe);

/// Returns the inputs' indexes, oldest first, if the inputs are checkpoints of one run. Otherwise
/// returns an empty list.
std::vector<size_t> order_within_run(const OpenInputs& inputs);

/// Reopens the inputs other than the donor with their optimizers, which hold the master weights.
void reopen_with_optimizers(OpenInputs& inputs, const Recipe& recipe);

}  // namespace ckavg
