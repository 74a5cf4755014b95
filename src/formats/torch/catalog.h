#pragma once

#include <string>
#include <vector>

#include "codec/pickle_view.h"
#include "formats/torch/archive.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

/// The way from the pickle's root to one of its objects.
using Route = std::vector<pickle::Edge>;

struct Routes {
  std::vector<Route> entries;
  std::vector<Route> optimizers;
};

/// The tensors in a pickle, named by the keys and attributes that lead to them.
struct Catalog {
  std::vector<Entry> entries;
  Routes routes;  ///< Only for Scope::whole.
  std::vector<std::string> numpy_arrays;
};

Catalog make_catalog(const pickle::Graph& graph, const Archive& archive, Scope scope);

/// Whether a node is an optimizer's state dict.
bool is_optimizer_state(const pickle::Graph& graph, pickle::Id id);

}  // namespace ckavg::pytorch
