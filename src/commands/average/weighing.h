// The step of an average that gives each input its weight. docs/selection.md has the formulas.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "commands/average/inputs.h"
#include "model/arithmetic.h"

namespace ckavg {

struct InputWeights {
  std::vector<double> unscaled;  ///< One for each input, before they are scaled to sum to 1.
  std::shared_ptr<const Arithmetic> arithmetic;
  bool normalize = true;  ///< False if the user asked for the weights to be used as they are.
  std::string origin;     ///< For AverageResult::weighting.
  Diagnostics diagnostics;
};

/// Takes the weights from --weights, from the plan of --inputs-from, or else from --weighting.
InputWeights weigh_inputs(const OpenInputs& inputs, const Recipe& recipe);

}  // namespace ckavg
