// Where a tensor sits in a checkpoint. Its name is the keys that lead to it, joined by dots, and
// its path says what kind of container each key leads into.
//
// In {"model": Module(layers=[Linear()]), "optimizer": {...}} the tensor "model.layers.0.weight"
// has the path: mapping (""), module ("model"), module ("model.layers"), module ("model.layers.0").
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

struct Segment {
  enum class Kind : uint8_t {
    mapping,
    list,
    module,     ///< A pickled nn.Module. With all its children, it is one model.
    component,  ///< A subfolder of a pipeline.

    // A key must name these to select what they hold. "model" does not select "model.optimizer.x".
    object,  ///< An instance of any other class, or a module's extra state.
    optimizer,
    file,  ///< A side file of a model's folder. All that it holds is one set of weights.
    part,  ///< A file of a tree other than the main one. It may hold several sets.
  };

  Kind kind;
  size_t end;  ///< The container's name is this much of the tensor's.

  [[nodiscard]] bool must_be_named() const { return kind >= Kind::object; }
};

/// The containers that hold a tensor, outermost first. It may be empty in a flat format.
using TensorPath = std::vector<Segment>;

/// Whether `key` selects the tensor. "model" selects "model.fc.weight", but not "model_ema.w". The
/// empty key selects a bare state dict's own tensors or all of a pickled module, but no mapping
/// that is saved beside them.
bool is_under(std::string_view key, std::string_view name, const TensorPath& path);

/// The key of the set of weights that the tensor belongs to: its outermost module, or else the
/// mapping that holds it.
std::string key_of(std::string_view name, const TensorPath& path);

/// The path of a tensor whose name has gained the name of `outer` and a dot in front.
TensorPath inside(Segment outer, const TensorPath& path);

}  // namespace ckavg
