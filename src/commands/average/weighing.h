// The step of an average that gives each input its weight. docs/selection.md has the formulas.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "commands/average/inputs.h"
#include "model/arithmetic.h"

namespace ckavg {

struct InputWeights {
  std::vector<double> unscaled;  ///< One weight for each input, before scaling to sum to 1.
  std::shared_ptr<const Arithmetic> arithmetic;
  bool normalize = true;  ///< False if the user asked for the weights to be used as they are.
  std::string origin;     ///< The value for AverageResult::weighting.
  Diagnostics diagnostics;
};

/// Takes the weights from --weights, from the earlier result that --inputs-from names, or else from
/// --weighting.
InputWeights weigh_inputs(const OpenInputs& inputs, const Recipe& recipe);

}  // namespace ckavg
