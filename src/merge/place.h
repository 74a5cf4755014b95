#pragma once

#include <map>
#include <optional>
#include <string>

#include "model/checkpoint.h"

namespace ckavg::merging {

/// A place is one tensor of a merge's output, with the base's value for that tensor.
struct Place {
  std::string name;
  std::optional<size_t> entry;  ///< Empty if the base's files lack the tensor.
  ValuePtr value;  ///< The base's tensor. Null if the base has none that a change could apply to.
};

/// A variant is an input seen as a whole model: a map from a place's index to the input's tensor. A
/// place that is absent from the map has the base's tensor.
using Variant = std::map<size_t, ValuePtr>;

}  // namespace ckavg::merging
