// A DTensor, as one rank saves it with torch.save:
//
//   _rebuild_from_type_v2(_rebuild_wrapper_subclass, DTensor, (class, dtype, whole shape, ...),
//                         (None, {"_local_tensor": this rank's share, "_spec": spec}))
//
// The spec has a mesh of ranks with this one's coordinates in it, and a placement for each
// dimension of the mesh: Shard(dim) or Replicate().
#pragma once

#include <optional>
#include <vector>

#include "codec/pickle_view.h"
#include "model/box.h"

namespace ckavg::pytorch {

/// How a rank's share stands to the whole tensor.
struct Sharding {
  struct Cut {
    size_t axis;
    uint64_t coordinate;  ///< How many shares come before this one along the axis.
  };

  Shape whole;
  std::vector<Cut> cuts;  ///< Each along another axis. None if every rank has all of it.
};

struct LocalShard {
  pickle::Member tensor;
  Sharding sharding;
};

/// Empty if the node is not a DTensor.
std::optional<LocalShard> find_local_shard(const pickle::Graph& graph, pickle::Id id,
                                           Allowance& work);

}  // namespace ckavg::pytorch
