#include "formats/torch/catalog.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/torch/tensor_nodes.h"
#include "model/weight_keys.h"

namespace ckavg::pytorch {
namespace {

using pickle::Graph;
using pickle::Id;
using pickle::Member;

bool is_numpy_array(const Graph& graph, Id id) {
  const std::string_view maker = graph.maker_name(id);
  return maker.ends_with("multiarray._reconstruct") || maker.ends_with("numeric._frombuffer");
}

// Marks the nodes from which a tensor or a NumPy array can be reached. The walk can skip all other
// nodes, and so avoids the cycles in a pickled config.
std::vector<bool> find_array_ancestors(const Graph& graph) {
  std::vector<std::pair<Id, Id>> parents;  // Child, then parent.
  std::vector<Id> pending;
  std::vector<bool> seen(graph.size());
  seen[graph.root] = true;
  for (std::vector<Id> unvisited = {graph.root}; !unvisited.empty();) {
    const Id id = unvisited.back();
    unvisited.pop_back();
    if (is_tensor_node(graph, id) || is_numpy_array(graph, id)) {
      pending.push_back(id);
      continue;
    }
    graph[id].for_each_child([&](Id child) {
      if (!graph[child].has_children()) return;
      parents.emplace_back(child, id);
      if (!seen[child]) unvisited.push_back(child);
      seen[child] = true;
    });
  }
  std::ranges::sort(parents);
  std::vector<bool> holds(graph.size());
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (holds[id]) continue;
    holds[id] = true;
    for (const auto& link : std::ranges::equal_range(parents, id, {}, &std::pair<Id, Id>::first)) {
      pending.push_back(link.second);
    }
  }
  return holds;
}

// Returns `inner` with the route of `outer` prepended to its own route.
Member with_route_through(const Member& outer, Member inner) {
  inner.route.insert(inner.route.begin(), outer.route.begin(), outer.route.end());
  return inner;
}

bool is_registry(const Member& attribute) {
  return is_one_of(attribute.name, {"_parameters", "_buffers", "_modules"});
}

// Returns a pickled nn.Module's members, under the names that state_dict() would use.
std::vector<Member> registered_members(const Graph& graph, const std::vector<Member>& attributes,
                                       Allowance& work) {
  std::vector<Member> members;
  for (const Member& attribute : attributes) {
    if (!is_registry(attribute)) continue;
    for (const Member& item : pickle::items(graph, attribute.value, work)) {
      members.push_back(with_route_through(attribute, item));
    }
  }
  return members;
}

// Returns the tensors that a module holds as plain attributes, or in plain lists and dicts. For
// example, an RNN lists its parameters again in _flat_weights, and computes with that list.
std::vector<Member> unregistered_tensors(const Graph& graph, const std::vector<Member>& attributes,
                                         Allowance& work) {
  std::vector<Member> tensors;
  for (const Member& attribute : attributes) {
    if (is_tensor_node(graph, attribute.value)) {
      tensors.push_back(attribute);
    } else if (!is_registry(attribute)) {
      for (Member& item : pickle::items(graph, attribute.value, work)) {
        if (!is_tensor_node(graph, item.value)) continue;
        work.spend(attribute.name.size());
        item.name = attribute.name + '.' + item.name;
        tensors.push_back(with_route_through(attribute, item));
      }
    }
  }
  return tensors;
}

class Walker {
 public:
  Walker(const Graph& graph, const Archive& archive, Scope scope, bool opens_shards)
      : graph_(graph),
        archive_(archive),
        scope_(scope),
        opens_shards_(opens_shards),
        holds_(find_array_ancestors(graph)),
        open_(graph.size()) {}

  Catalog run() && {
    visit(graph_.root, {});
    return std::move(catalog_);
  }

 private:
  struct Place {
    std::string name;
    Route route;
    Role role = Role::weight;
    TensorPath path;

    void enter(Segment::Kind kind) { path.push_back({kind, name.size()}); }

    [[nodiscard]] Place of(const Member& member) const {
      Place inner = *this;
      inner.name += (route.empty() ? "" : ".") + member.name;
      inner.route.insert(inner.route.end(), member.route.begin(), member.route.end());
      return inner;
    }
  };

  void visit(Id id, Place place) {
    // Shared containers multiply the paths through a graph, so a small file could have
    // exponentially many paths. Each visit is charged as much as a name of this many bytes.
    constexpr uint64_t kWorkPerVisit = 100;
    work_.spend(kWorkPerVisit + place.name.size() + (sizeof(pickle::Edge) * place.route.size()) +
                (sizeof(Segment) * place.path.size()) + graph_[id].updates().size());
    limits::kPickleDepth.check(place.route.size());
    if (is_tensor_node(graph_, id)) {
      if (const auto shard = opens_shards_ ? find_local_shard(graph_, id, work_) : std::nullopt) {
        catalog_.shardings.emplace(catalog_.entries.size(), shard->sharding);
        std::ranges::copy(shard->tensor.route, std::back_inserter(place.route));
        id = shard->tensor.value;
        if (!is_tensor_node(graph_, id)) fail(ErrorKind::corrupt, "a DTensor holds no tensor");
      }
      limits::kTensors.check(catalog_.entries.size() + 1);
      catalog_.entries.push_back({place.name,
                                  decode_tensor(graph_, archive_, id, place.name, work_),
                                  place.role, std::move(place.path)});
      if (scope_ == Scope::whole) catalog_.routes.entries.push_back(std::move(place.route));
    } else if (is_numpy_array(graph_, id)) {
      if (place.role == Role::weight) catalog_.numpy_arrays.push_back(place.name);
    } else if (!open_[id]) {
      open_[id] = true;
      visit_container(id, std::move(place));
      open_[id] = false;
    }
  }

  void visit_container(Id id, Place place) {
    if (place.role == Role::weight && is_optimizer(id, place)) {
      if (scope_ != Scope::whole) return;
      place.role = Role::optimizer;
      place.enter(Segment::Kind::optimizer);
      catalog_.routes.optimizers.push_back(place.route);
    }
    if (!holds_[id]) return;
    const bool is_in_module =
        std::ranges::count(place.path, Segment::Kind::module, &Segment::kind) > 0;
    if (scope_ == Scope::whole && place.role == Role::weight && !is_in_module)
      catalog_.routes.containers.emplace(place.name, place.route);

    const std::vector<Member> items = pickle::items(graph_, id, work_);
    if (!items.empty()) {
      place.enter(pickle::is_sequence(graph_, id) ? Segment::Kind::list : Segment::Kind::mapping);
      visit_members(id, items, place);
      return;
    }
    const std::vector<Member> attributes = pickle::attributes(graph_, id, work_);
    if (std::ranges::count(attributes, "_modules", &Member::name) == 0) {
      place.enter(Segment::Kind::object);
      visit_members(id, attributes, place);
      return;
    }
    place.enter(Segment::Kind::module);
    visit_members(id, registered_members(graph_, attributes, work_), place);
    for (const Member& member : unregistered_tensors(graph_, attributes, work_)) {
      Place inner = place.of(member);
      if (inner.role == Role::weight) inner.role = Role::attribute;
      inner.enter(Segment::Kind::object);
      visit(member.value, std::move(inner));
    }
  }

  void visit_members(Id container, const std::vector<Member>& members, const Place& place) {
    for (const Member& member : members) {
      // An optimizer with no state yet holds no tensor, but --drop-optimizer must still remove it.
      const bool may_be_optimizer = container == graph_.root && is_optimizer_key(member.name);
      if (!holds_[member.value] && !may_be_optimizer) continue;
      Place inner = place.of(member);
      if (member.name.ends_with("_extra_state") && !is_tensor_node(graph_, member.value)) {
        inner.role = Role::bookkeeping;
        inner.enter(Segment::Kind::object);
      }
      visit(member.value, std::move(inner));
    }
  }

  [[nodiscard]] bool is_optimizer(Id id, const Place& place) const {
    // Some scripts save the optimizer's name, as text, under a key such as "optimizer". They need
    // that name in order to load, so it must not be dropped.
    return (is_optimizer_key(place.name) && !graph_[id].is_text()) ||
           is_optimizer_state(graph_, id);
  }

  const Graph& graph_;
  const Archive& archive_;
  Scope scope_;
  bool opens_shards_;
  std::vector<bool> holds_;
  std::vector<bool> open_;  // Marks the containers on the current path, to stop at cycles.
  Allowance work_{limits::kNamingWork};
  Catalog catalog_;
};

}  // namespace

Catalog make_catalog(const Graph& graph, const Archive& archive, Scope scope, bool opens_shards) {
  return scope == Scope::metadata ? Catalog() : Walker(graph, archive, scope, opens_shards).run();
}

bool is_optimizer_state(const Graph& graph, Id id) {
  return pickle::find_item(graph, id, "param_groups") ||
         graph.maker_name(id).starts_with("torch.optim.");
}

}  // namespace ckavg::pytorch
