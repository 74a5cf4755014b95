#include "formats/torch/dtensor.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::pytorch {
namespace {

using pickle::Graph;
using pickle::Id;
using pickle::Member;

Member named(const std::vector<Member>& members, std::string_view name) {
  const auto found = std::ranges::find(members, name, &Member::name);
  if (found == members.end()) {
    fail(ErrorKind::unsupported,
         "it has a DTensor with no {}, which every known version of torch saves", name);
  }
  return *found;
}

std::vector<Sharding::Cut> read_cuts(const Graph& graph, Id spec, size_t rank, Allowance& work) {
  const std::vector<Member> fields = pickle::attributes(graph, spec, work);
  const Id mesh = named(fields, "mesh").value;
  const std::vector<Member> coordinates = pickle::items(
      graph, named(pickle::attributes(graph, mesh, work), "_coordinate_on_dim").value, work);

  std::vector<Sharding::Cut> cuts;
  for (const Member& placement : pickle::items(graph, named(fields, "placements").value, work)) {
    const std::string_view kind = graph.maker_name(placement.value);
    if (kind.ends_with(".Replicate")) continue;
    const Id dim = kind.ends_with(".Shard")
                       ? named(pickle::attributes(graph, placement.value, work), "dim").value
                       : placement.value;
    const auto axis = static_cast<size_t>(graph[dim].number());
    if (!kind.ends_with(".Shard") || axis >= rank ||
        std::ranges::count(cuts, axis, &Sharding::Cut::axis) > 0) {
      fail(ErrorKind::unsupported,
           "it has a DTensor that is placed as {}, or is cut twice along one axis. Join each "
           "checkpoint's shards with its trainer's tool, and average those",
           quote(kind));
    }
    cuts.push_back(
        {axis, pickle::as_size(graph, named(coordinates, placement.name).value, "a coordinate")});
  }
  return cuts;
}

}  // namespace

std::optional<LocalShard> find_local_shard(const Graph& graph, Id id, Allowance& work) {
  if (graph[id].kind() != pickle::Kind::call) return std::nullopt;
  const Id arguments = graph[id].parts()[1];
  const std::span<const Id> given = graph[arguments].parts();
  if (given.size() != 4 || !graph.global_name(given[1]).ends_with(".DTensor")) return std::nullopt;

  LocalShard shard;
  const Id shape = named(pickle::items(graph, given[2], work), "2").value;
  shard.sharding.whole = pickle::as_sizes(graph, shape, work);

  std::vector<pickle::Edge> route = {{id, 1, false}, {arguments, 3, false}};
  const Member slots = named(pickle::items(graph, given[3], work), "1");
  const std::vector<Member> state = pickle::items(graph, slots.value, work);
  shard.tensor = named(state, "_local_tensor");
  route.insert(route.end(), slots.route.begin(), slots.route.end());
  shard.tensor.route.insert(shard.tensor.route.begin(), route.begin(), route.end());
  shard.sharding.cuts =
      read_cuts(graph, named(state, "_spec").value, shard.sharding.whole.size(), work);
  return shard;
}

}  // namespace ckavg::pytorch
