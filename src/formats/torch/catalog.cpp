#include "formats/torch/catalog.h"

#include <algorithm>
#include <unordered_set>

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

// Marks the nodes from which an array can be reached. The walk need not enter the others, which
// spares it the cycles of a config.
std::vector<bool> find_holders(const Graph& graph) {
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

Member behind(const Member& outer, Member inner) {
  inner.route.insert(inner.route.begin(), outer.route.begin(), outer.route.end());
  return inner;
}

// A pickled nn.Module's members under the names that its state_dict() gives them.
std::vector<Member> module_members(const Graph& graph, const std::vector<Member>& attributes,
                                   Allowance& work) {
  std::vector<Member> members;
  std::unordered_set<Id> own;
  for (const Member& attribute : attributes) {
    if (!is_one_of(attribute.name, {"_parameters", "_buffers", "_modules"})) continue;
    for (const Member& item : pickle::items(graph, attribute.value, work)) {
      members.push_back(behind(attribute, item));
      own.insert(item.value);
    }
  }
  // An RNN lists its parameters again in _flat_weights, and computes with that list.
  for (const Member& attribute : attributes) {
    if (!pickle::is_sequence(graph, attribute.value)) continue;
    for (Member& item : pickle::items(graph, attribute.value, work)) {
      if (!own.contains(item.value)) continue;
      work.spend(attribute.name.size());
      item.name = attribute.name + '.' + item.name;
      members.push_back(behind(attribute, item));
    }
  }
  return members;
}

class Walker {
 public:
  Walker(const Graph& graph, const Archive& archive, Scope scope)
      : graph_(graph),
        archive_(archive),
        scope_(scope),
        holds_(find_holders(graph)),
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
    size_t parent_size = 0;
    size_t fence = 0;

    void fence_off(Role new_role) {
      role = new_role;
      fence = std::max<size_t>(name.size(), 1);
    }
  };

  void visit(Id id, Place place) {
    // Shared containers multiply the paths through a graph, so a small file could name no end of
    // them. A visit costs about as much as a name of this many bytes.
    constexpr uint64_t kWorkPerVisit = 100;
    work_.spend(kWorkPerVisit + place.name.size() + (sizeof(pickle::Edge) * place.route.size()) +
                graph_[id].updates().size());
    limits::kPickleDepth.check(place.route.size());
    if (is_tensor_node(graph_, id)) {
      limits::kTensors.check(catalog_.entries.size() + 1);
      catalog_.entries.push_back({place.name,
                                  decode_tensor(graph_, archive_, id, place.name, work_),
                                  place.role, place.parent_size, place.fence});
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
      place.fence_off(Role::optimizer);
      catalog_.routes.optimizers.push_back(place.route);
    }
    if (!holds_[id]) return;
    if (!pickle::is_sequence(graph_, id)) {
      // Beside a bare state dict's own tensors, a nested mapping is something else.
      if (place.parent_size == 0) place.fence = std::max(place.fence, place.name.size());
      place.parent_size = place.name.size();
    }

    std::vector<Member> members = pickle::items(graph_, id, work_);
    if (members.empty()) {
      members = pickle::attributes(graph_, id, work_);
      if (std::ranges::count(members, "_modules", &Member::name) > 0) {
        members = module_members(graph_, members, work_);
      } else {
        place.fence_off(place.role);
      }
    }
    for (const Member& member : members) {
      // An optimizer with no state yet holds no tensor, but is dropped all the same.
      if (!holds_[member.value] && !(id == graph_.root && is_optimizer_key(member.name))) continue;
      Place inner = place;
      inner.name += (place.route.empty() ? "" : ".") + member.name;
      inner.route.insert(inner.route.end(), member.route.begin(), member.route.end());
      if (member.name.ends_with("_extra_state") && !is_tensor_node(graph_, member.value)) {
        inner.fence_off(Role::bookkeeping);
      }
      visit(member.value, std::move(inner));
    }
  }

  [[nodiscard]] bool is_optimizer(Id id, const Place& place) const {
    // Some scripts save the optimizer's name under such a key, and need it to load.
    return (is_optimizer_key(place.name) && !graph_[id].is_text()) ||
           is_optimizer_state(graph_, id);
  }

  const Graph& graph_;
  const Archive& archive_;
  Scope scope_;
  std::vector<bool> holds_;
  std::vector<bool> open_;  // The containers that the walk is within.
  Allowance work_{limits::kNamingWork};
  Catalog catalog_;
};

}  // namespace

Catalog make_catalog(const Graph& graph, const Archive& archive, Scope scope) {
  return scope == Scope::metadata ? Catalog() : Walker(graph, archive, scope).run();
}

bool is_optimizer_state(const Graph& graph, Id id) {
  return pickle::find_item(graph, id, "param_groups") ||
         graph.maker_name(id).starts_with("torch.optim.");
}

}  // namespace ckavg::pytorch
