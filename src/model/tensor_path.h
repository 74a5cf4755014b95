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

/// One container on the way to a tensor.
struct Segment {
  enum class Kind : uint8_t {
    mapping,
    list,
    module,     ///< A pickled nn.Module, which together with its children is one model.
    component,  ///< A subfolder of a pipeline.

    // The tensors in the following kinds of container are selected only by a key that names the
    // container. For example, "model" does not select "model.optimizer.x".
    object,  ///< An instance of any other class, or a module's extra state.
    optimizer,
    file,  ///< A side file of a model's folder. All of the file's tensors are one set of weights.
    part,  ///< A file of a tree other than the main file. May hold several sets of weights.
  };

  Kind kind;
  size_t end;  ///< The container's name is the first `end` characters of the tensor's name.

  [[nodiscard]] bool must_be_named() const { return kind >= Kind::object; }
};

/// The containers that hold a tensor, outermost first. May be empty in a flat format.
using TensorPath = std::vector<Segment>;

/// Whether `key` selects the tensor. "model" selects "model.fc.weight", but not "model_ema.w". The
/// empty key selects a bare state dict's own tensors or all of a pickled module, but no mapping
/// that is saved beside them.
bool is_under(std::string_view key, std::string_view name, const TensorPath& path);

/// Returns the key of the set of weights that the tensor belongs to: the name of the tensor's
/// outermost module, or else of the mapping that holds the tensor.
std::string key_of(std::string_view name, const TensorPath& path);

/// Returns `path` nested inside `outer`, for a tensor whose name was prefixed with the name of
/// `outer` and a dot.
TensorPath inside(Segment outer, const TensorPath& path);

}  // namespace ckavg
