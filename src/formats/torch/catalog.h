// Finds and names the tensors in a torch.save pickle.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "codec/pickle_view.h"
#include "formats/torch/archive.h"
#include "formats/torch/dtensor.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

/// The edges that lead from the pickle's root to one of its objects.
using Route = std::vector<pickle::Edge>;

struct Routes {
  std::vector<Route> entries;
  std::vector<Route> optimizers;

  /// The mappings, lists and objects that hold tensors, by name. Those inside optimizers and
  /// modules are left out.
  std::map<std::string, Route> containers;
};

/// The tensors in a pickle, named by the keys and attributes that lead to them.
struct Catalog {
  std::vector<Entry> entries;
  Routes routes;  ///< Only for Scope::whole.
  std::vector<std::string> numpy_arrays;
  /// By entry index, for entries that are a DTensor's share.
  std::map<size_t, Sharding> shardings;
};

/// Lists the tensors in `graph`. If `opens_shards` is set, a DTensor's entry is this rank's share,
/// which is of use only to a caller that has the other ranks' files too. Otherwise a DTensor is
/// opaque.
Catalog make_catalog(const pickle::Graph& graph, const Archive& archive, Scope scope,
                     bool opens_shards);

/// Whether a node is an optimizer's state dict.
bool is_optimizer_state(const pickle::Graph& graph, pickle::Id id);

}  // namespace ckavg::pytorch
