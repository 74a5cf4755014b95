#pragma once

#include <map>
#include <string>
#include <vector>

#include "codec/pickle_view.h"
#include "formats/torch/archive.h"
#include "formats/torch/dtensor.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

/// The way from the pickle's root to one of its objects.
using Route = std::vector<pickle::Edge>;

struct Routes {
  std::vector<Route> entries;
  std::vector<Route> optimizers;

  /// By name, the mappings, lists and objects that hold tensors, outside optimizers and modules.
  std::map<std::string, Route> containers;
};

/// The tensors in a pickle, named by the keys and attributes that lead to them.
struct Catalog {
  std::vector<Entry> entries;
  Routes routes;  ///< Only for Scope::whole.
  std::vector<std::string> numpy_arrays;
  std::map<size_t, Sharding> shardings;  ///< By entry, for those that are a DTensor's share.
};

/// A DTensor is opaque, unless the caller has the other ranks' files too and `opens_shards`.
Catalog make_catalog(const pickle::Graph& graph, const Archive& archive, Scope scope,
                     bool opens_shards);

/// Whether a node is an optimizer's state dict.
bool is_optimizer_state(const pickle::Graph& graph, pickle::Id id);

}  // namespace ckavg::pytorch
