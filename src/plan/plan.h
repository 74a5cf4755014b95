// Decides what becomes of each tensor, and finds every mismatch. It writes nothing.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "model/checkpoint.h"

namespace ckavg {

struct Plan {
  Weights weights;               ///< The donor's, whether they are averaged or kept.
  std::vector<ValuePtr> values;  ///< For each of the donor's entries: its mean, or null to keep it.
  std::optional<DType> cast;
  Diagnostics diagnostics;
};

/// The plan refers to the inputs' tensors, and must not outlive them.
Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options);

}  // namespace ckavg
