#include "formats/torch/rewrite.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "formats/torch/tensor_nodes.h"
#include "model/weight_keys.h"

namespace ckavg::pytorch {
namespace {

using pickle::Edge;
using pickle::Id;

class Rewriter {
 public:
  Rewriter(const Archive& donor, std::span<const Entry> entries, const Routes& routes,
           const Changes& changes)
      : donor_(donor),
        entries_(entries),
        routes_(routes),
        changes_(changes),
        graph_(pickle::read(donor.pickle->read(limits::kPickleBytes)).graph),
        references_(graph_.count_references()) {
    for (const StorageId& storage : reachable_storages(graph_)) {
      keys_.emplace(donor.find_storage(storage.key).get(), storage.key);
    }
  }

  OutputFile run() && {
    detach_averaged_tensors();
    std::vector<Edge> dropped = detach_optimizers();
    attach_averaged_tensors();
    erase_items(std::move(dropped));
    make_model_ordered();

    std::vector<OutputStorage> storages;
    for (const StorageId& storage : reachable_storages(graph_)) {
      const auto computed = computed_.find(storage.key);
      storages.push_back({std::string(storage.key),
                          computed != computed_.end() ? Content(computed->second)
                                                      : Content(storage_record(donor_, storage)),
                          size_of(storage.dtype)});
    }
    const RecordPtr pickle =
        edited_ ? whole_record(source_from_bytes("the output", pickle::write(graph_)))
                : donor_.pickle;
    return donor_.legacy ? lay_out_legacy(donor_, pickle, std::move(storages))
                         : lay_out_zip(donor_, pickle, storages, changes_.provenance);
  }

 private:
  struct Detached {
    size_t entry;
    Id* slot;
    Id node;
  };

  // Follows a route, and replaces each shared container on the way with a private copy, so that an
  // edit at the route's end affects nothing else. For example, an EMA that is the very same dict as
  // the model keeps its values. Returns the route's last edge.
  Edge unshare_route(const Route& route) {
    Id current = graph_.root;
    for (size_t i = 0; i + 1 < route.size(); ++i) {
      Id& child = pickle::target(graph_, {current, route[i].index, route[i].is_update});
      if (references_[child] > 1) {
        --references_[child];
        child = graph_.add_copy(child);
        references_.resize(graph_.size(), 1);
        graph_[child].for_each_child([&](Id grandchild) { ++references_[grandchild]; });
      }
      current = child;
    }
    return {current, route.back().index, route.back().is_update};
  }

  // Replaces each averaged tensor with None for the time being. Any storage that the root still
  // reaches afterwards must keep the donor's values.
  void detach_averaged_tensors() {
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!changes_.values[i]) continue;
      const Route& route = routes_.entries[i];
      Id& slot = route.empty() ? graph_.root : pickle::target(graph_, unshare_route(route));
      detached_.push_back({i, &slot, slot});
    }
    const Id none = graph_.add_none();
    for (const Detached& tensor : detached_) *tensor.slot = none;
  }

  [[nodiscard]] std::vector<Route> routes_to_optimizers() const {
    std::vector<Route> routes = routes_.optimizers;
    for (const std::string& key : changes_.optimizer_keys) {
      if (const auto container = routes_.containers.find(key);
          container != routes_.containers.end()) {
        routes.push_back(container->second);
        continue;
      }
      // In a flat mapping the key has no container, and is only a prefix of some names.
      for (size_t i = 0; i < entries_.size(); ++i) {
        if (is_within_key(entries_[i].name, key)) routes.push_back(routes_.entries[i]);
      }
    }
    // Deepest first: one optimizer may hold another, and a route cannot be followed through a
    // detached node.
    std::ranges::stable_sort(routes, std::greater(), &Route::size);
    return routes;
  }

  std::vector<Edge> detach_optimizers() {
    std::vector<Edge> edges;
    if (!changes_.drop_optimizer) return edges;
    for (const Route& route : routes_to_optimizers()) {
      if (route.empty()) continue;
      edges.push_back(unshare_route(route));
      pickle::target(graph_, edges.back()) = graph_.add_none();
      edited_ = true;
    }
    return edges;
  }

  void attach_averaged_tensors() {
    // For each storage, the values that would be written to it. Null means the donor's old bytes.
    std::unordered_map<std::string_view, std::set<const Value*>> claims;
    for (const StorageId& storage : reachable_storages(graph_)) claims[storage.key].insert(nullptr);
    for (const Detached& tensor : detached_) {
      claims[storage_key(tensor)].insert(changes_.values[tensor.entry].get());
    }
    for (const Detached& tensor : detached_) {
      const Tensor& old = *entries_[tensor.entry].tensor();
      const Piece& piece = old.first_piece();
      const ValuePtr& value = changes_.values[tensor.entry];
      const std::optional<AxisOrder> packing = piece.packing();
      Elements elements = Elements::whole(value);
      if (packing) elements.order = *packing;  // Channels-last weights stay channels-last.

      if (packing && old.bytes() == piece.record->size && old.dtype() == value->dtype &&
          old.shape() == value->shape && !old.conjugated && !old.negated &&
          claims[storage_key(tensor)].size() == 1) {
        computed_.emplace(storage_key(tensor), std::move(elements));
        *tensor.slot = tensor.node;
      } else {
        *tensor.slot = tensor_on_own_storage(tensor.node, elements);
      }
    }
  }

  [[nodiscard]] std::string_view storage_key(const Detached& tensor) const {
    return keys_.at(entries_[tensor.entry].tensor()->first_piece().record.get());
  }

  Id tensor_on_own_storage(Id old, const Elements& elements) {
    edited_ = true;
    const Value& value = *elements.value;
    std::string& key = new_keys_[&value];
    if (key.empty()) {
      while (donor_.find_storage(std::to_string(next_key_))) ++next_key_;
      key = std::to_string(next_key_++);
      computed_.emplace(key, elements);
    }
    // One object under two names, such as a shared Parameter, stays one object.
    const auto [node, is_new] = new_nodes_.try_emplace({old, &value});
    if (is_new) {
      node->second = add_tensor_like(
          graph_, old,
          {key, value.dtype, value.shape, packed_strides(value.shape, computed_.at(key).order)});
    }
    return node->second;
  }

  // Removes detached items from their dicts. A list or an object keeps the None that replaced the
  // item.
  void erase_items(std::vector<Edge> edges) {
    std::ranges::sort(edges, std::greater(), &Edge::index);
    for (const Edge& edge : edges) {
      auto& updates = graph_.edit_updates(edge.from);
      if (edge.is_update && updates[edge.index].op == pickle::Update::Op::set_item) {
        updates.erase(updates.begin() + edge.index);
      }
    }
  }

  // Turns a plain dict under "model" into an OrderedDict, as fairseq's averaging script does.
  void make_model_ordered() {
    if (std::ranges::count(changes_.keys, "model") == 0) return;
    const std::optional<Id> model = pickle::find_item(graph_, graph_.root, "model");
    if (!model || graph_[*model].kind() != pickle::Kind::dict) return;
    graph_.make_ordered(*model);
    edited_ = true;
  }

  const Archive& donor_;
  std::span<const Entry> entries_;
  const Routes& routes_;
  const Changes& changes_;
  pickle::Graph graph_;
  std::vector<uint32_t> references_;
  std::unordered_map<const Record*, std::string_view> keys_;
  std::vector<Detached> detached_;
  std::unordered_map<std::string_view, Elements> computed_;  // By storage key.
  std::unordered_map<const Value*, std::string> new_keys_;
  std::map<std::pair<Id, const Value*>, Id> new_nodes_;
  uint64_t next_key_ = 0;
  bool edited_ = false;
};

}  // namespace

OutputFile rewrite(const Archive& donor, std::span<const Entry> entries, const Routes& routes,
                   const Changes& changes) {
  return Rewriter(donor, entries, routes, changes).run();
}

}  // namespace ckavg::pytorch
