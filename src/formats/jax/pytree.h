// What Orbax and Flax have in common: a tree of arrays, which JAX calls a pytree. This file finds
// the sets of tensors in such a tree from its keys.
//
// In {"params": {"Dense_0": {"kernel"}}, "opt_state": ..., "step": ...} the root is a *container*,
// since it holds the state of a training. "params" is one set of weights, whatever nests inside it.
// A root with no such keys, like the state of an NNX model, is itself one set.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg::jax {

/// The keys that lead from the root to a leaf. A list's keys are its indexes.
using KeyPath = std::vector<std::string>;

struct LeafPlace {
  std::string name;  ///< The keys, joined by dots.
  TensorPath path;
  Role role = Role::weight;

  /// How many of the keys lead to the optimizer's state that holds the leaf. 0 if none does.
  size_t optimizer_depth = 0;
};

std::vector<LeafPlace> place_leaves(std::span<const KeyPath> leaves);

Entry entry_at(const LeafPlace& place, std::variant<Tensor, Opaque> data);

/// Returns the keys of the model that a server loads: its parameters and its batch statistics.
std::vector<std::string> model_keys(std::span<const Entry> entries);

/// Returns the dtype that NumPy or ml_dtypes calls `name`, or nullopt if ckavg cannot average it.
std::optional<DType> dtype_named(std::string_view name);

/// The base of both formats.
class TreeCheckpoint : public Checkpoint {
 public:
  [[nodiscard]] bool knows_its_model() const override { return true; }
  [[nodiscard]] bool stores_ties() const override { return false; }
  [[nodiscard]] Weights weights(const std::vector<std::string>& keys) const override;

 protected:
  using Checkpoint::Checkpoint;
};

}  // namespace ckavg::jax
