#pragma once

#include "codec/json.h"
#include "codec/pickle.h"
#include "formats/torch/archive.h"

namespace ckavg::pytorch {

/// Converts the numbers and text in a pickle to JSON with the same nesting, for finding steps and
/// metrics. An object becomes its attributes, and a one-element tensor becomes its value. Large or
/// deeply nested values are left out, but every top-level key is kept, with null if need be.
std::shared_ptr<const Json> plain_state(const pickle::Graph& graph, const Archive& archive);

}  // namespace ckavg::pytorch
