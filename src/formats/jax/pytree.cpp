#include "formats/jax/pytree.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "model/weight_keys.h"

namespace ckavg::jax {
namespace {

struct TreeNode {
  std::map<std::string_view, std::unique_ptr<TreeNode>> children;
  std::optional<bool> is_container;  // Once known.

  [[nodiscard]] bool has(std::string_view key) const { return children.contains(key); }

  // NNX wraps each array in {"value": ...}.
  [[nodiscard]] bool is_array() const { return children.size() == (has("value") ? 1 : 0); }
};

bool names_ema(std::string_view key) {
  return key == "ema" || key.starts_with("ema_") || key.ends_with("_ema");
}

// An NNX optimizer holds its step, and once held its model, beside its "opt_state".
bool is_optimizer(std::string_view key, const TreeNode& node) {
  const bool has_moments = node.has("count") && node.has("mu") && node.has("nu");
  return has_moments || (is_optimizer_key(key) && !node.has("opt_state"));
}

// Optax's `ema` and its schedule-free optimizers keep what may be a copy of the weights. It is
// offered as a set of its own, and the planner then judges from its values whether to average it.
bool is_copy_in_optimizer(std::string_view key, const TreeNode& parent) {
  return (key == "ema" && parent.has("count")) || (key == "z" && parent.has("weight_sum"));
}

// A layer may have any name, so only the keys near the root count as evidence.
bool holds_training_state(const TreeNode& node, int levels) {
  return levels > 0 && std::ranges::any_of(node.children, [&](const auto& child) {
           const auto& [key, inner] = child;
           return is_one_of(key, {"params", "batch_stats"}) || is_optimizer(key, *inner) ||
                  (key == "step" && inner->is_array()) || (names_ema(key) && !inner->is_array()) ||
                  holds_training_state(*inner, levels - 1);
         });
}

bool is_container(std::string_view key, TreeNode& node, size_t depth) {
  constexpr int kLevels = 3;
  // MaxText keeps all of a model's collections under "params", which thus has a "params" too.
  if (!node.is_container) {
    node.is_container = key == "params"
                            ? node.has("params")
                            : holds_training_state(node, kLevels - static_cast<int>(depth));
  }
  return *node.is_container;
}

LeafPlace place_leaf(TreeNode& root, const KeyPath& keys) {
  LeafPlace place{.name = join(keys, ".")};
  if (!is_container("", root, 0)) {
    place.path = {{Segment::Kind::module, 0}};
    return place;
  }
  place.path = {{Segment::Kind::mapping, 0}};
  TreeNode* node = &root;
  size_t end = 0;
  for (size_t depth = 1; depth <= keys.size(); ++depth) {
    const std::string& key = keys[depth - 1];
    const TreeNode& parent = *std::exchange(node, node->children.at(key).get());
    end += key.size() + (depth > 1 ? 1 : 0);
    if (place.optimizer_depth > 0) {
      if (!is_copy_in_optimizer(key, parent)) continue;
      place.path.back() = {Segment::Kind::module, end};
      place.role = Role::weight;
      break;
    }
    if (is_optimizer(key, *node)) {
      place.path.push_back({Segment::Kind::optimizer, end});
      place.role = Role::optimizer;
      place.optimizer_depth = depth;
    } else if (node->children.empty()) {
      break;
    } else if (is_container(key, *node, depth)) {
      place.path.push_back({Segment::Kind::mapping, end});
    } else {
      place.path.push_back({Segment::Kind::module, end});
      break;
    }
  }
  return place;
}

// JAX's integers are int32, so a small uint32 is a random key or the count of its uses.
bool is_random_key(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  return tensor.dtype() == DType::uint32 &&
         (shape.empty() || shape.back() == 2 || shape.back() == 4);
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

}  // namespace

std::vector<LeafPlace> place_leaves(std::span<const KeyPath> leaves) {
  TreeNode root;
  Allowance naming(limits::kNamingWork);
  for (const KeyPath& keys : leaves) {
    limits::kTreeDepth.check(keys.size());
    TreeNode* node = &root;
    for (const std::string& key : keys) {
      naming.spend(key.size() + sizeof(std::string));
      std::unique_ptr<TreeNode>& child = node->children[key];
      if (!child) child = std::make_unique<TreeNode>();
      node = child.get();
    }
  }
  std::vector<LeafPlace> places;
  for (const KeyPath& keys : leaves) places.push_back(place_leaf(root, keys));
  return places;
}

Entry entry_at(const LeafPlace& place, std::variant<Tensor, Opaque> data) {
  Entry entry{place.name, std::move(data), place.role, place.path};
  if (entry.role == Role::weight && entry.tensor() != nullptr && is_random_key(*entry.tensor()))
    entry.role = Role::bookkeeping;
  return entry;
}

std::vector<std::string> model_keys(std::span<const Entry> entries) {
  std::vector<std::string> sets = other_weight_keys(entries, std::vector<bool>(entries.size()));
  if (sets.empty() || entries.front().path.front().kind == Segment::Kind::module) return {""};
  const auto is_raw = [](const std::string& key) {
    return std::ranges::none_of(split(key, '.'), names_ema);
  };
  // In order of preference. openpi serves the outermost "params", and trains "train_state.params".
  const std::array<std::function<bool(const std::string&)>, 4> tests = {
      [](const std::string& key) { return is_one_of(key, {"params", "params.params"}); },
      [&](const std::string& key) { return last_part(key) == "params" && is_raw(key); },
      [&](const std::string& key) { return key == "model"; }, is_raw};
  for (const auto& test : tests) {
    std::vector<std::string> keys;
    for (const std::string& key : sets) {
      if (!test(key)) continue;
      keys.push_back(key);
      const std::string statistics =
          key.substr(0, key.size() - last_part(key).size()) + "batch_stats";
      if (last_part(key) == "params" && std::ranges::count(sets, statistics) > 0)
        keys.push_back(statistics);
    }
    if (!keys.empty()) return keys;
  }
  return sets;
}

std::optional<DType> dtype_named(std::string_view name) {
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::name, name);
  const bool is_torchs_own = dtype && (family_of(*dtype) == Family::codes ||
                                       *dtype == DType::complex32 || *dtype == DType::bcomplex32);
  return is_torchs_own ? std::nullopt : dtype;
}

Weights TreeCheckpoint::weights(const std::vector<std::string>& keys) const {
  return weights_under(entries, keys.empty() ? model_keys(entries) : keys);
}

}  // namespace ckavg::jax
