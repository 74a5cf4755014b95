#pragma once

#include "codec/json.h"
#include "codec/pickle.h"
#include "formats/torch/archive.h"

namespace ckavg::pytorch {

/// The numbers and text in a pickle, nested as there, for finding steps and metrics. Objects give
/// their attributes, and tensors of one element their value. What is large or deep is left out, but
/// a key at the top stays, as null.
std::shared_ptr<const Json> plain_state(const pickle::Graph& graph, const Archive& archive);

}  // namespace ckavg::pytorch
