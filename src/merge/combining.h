// Turns one tensor's values in the base and in the inputs into its value in the output.
#pragma once

#include <string>
#include <vector>

#include "model/value.h"

namespace ckavg::merging {

struct Operands {
  std::string name;
  ValuePtr base;                 ///< Null for a tensor that the base lacks.
  std::vector<ValuePtr> inputs;  ///< An input that leaves the tensor alone has the base's value.
};

struct Rule {
  Method method;
  Mixing mixing;
  bool ignores_base;  ///< The mean is of the inputs themselves, and not of their changes.
  int64_t seed;
};

/// Returns the merged value of one floating tensor. A part that only some inputs have, such as a
/// new head or the rows of new tokens, is the mean of those inputs. The operands must have the same
/// shape, except for the size of a vocabulary.
ValuePtr combine(const Operands& operands, const Rule& rule, DType dtype);

}  // namespace ckavg::merging
