// A DTensor, as one rank saves it with torch.save:
//
//   _rebuild_from_type_v2(_rebuild_wrapper_subclass, DTensor, (class, dtype, whole shape, ...),
//                         (None, {"_local_tensor": this rank's share, "_spec": spec}))
//
// The spec has a mesh of ranks, this rank's coordinates in the mesh, and a placement for each
// dimension of the mesh: Shard(dim) or Replicate().
#pragma once

#include <optional>
#include <vector>

#include "codec/pickle_view.h"
#include "model/box.h"

namespace ckavg::pytorch {

/// Where one rank's share lies within the whole tensor.
struct Sharding {
  struct Cut {
    size_t axis;
    uint64_t coordinate;  ///< How many shares come before this one along the axis.
  };

  Shape whole;
  std::vector<Cut> cuts;  ///< At most one for each axis. Empty if every rank has the whole tensor.
};

struct LocalShard {
  pickle::Member tensor;
  Sharding sharding;
};

/// Returns this rank's share of a DTensor, or nullopt if the node is not a DTensor.
std::optional<LocalShard> find_local_shard(const pickle::Graph& graph, pickle::Id id,
                                           Allowance& work);

}  // namespace ckavg::pytorch
