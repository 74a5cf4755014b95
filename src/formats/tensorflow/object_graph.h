// The object graph of a tf.train.Checkpoint. A variable is saved once, under its shortest path, and
// with Keras 3 that path leads through the optimizer. So only the graph, and not a variable's key,
// shows whether the variable is a weight. The protobuf fields, by number:
//
//   node        children (1), attributes (2), slot variables (3)
//   child       node (1), name (2)
//   attribute   name (1), key (3)
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ckavg::tensorflow {

class ObjectGraph {
 public:
  static constexpr std::string_view kKey = "_CHECKPOINTABLE_OBJECT_GRAPH";

  struct Found {
    std::string path;  ///< Relative to the object at which the walk began.
    std::string key;
    bool is_variable;  ///< False for other state, such as a lookup table's.
  };

  explicit ObjectGraph(std::string_view bytes);

  /// Returns the state reachable from the object at path `root` without entering an optimizer. The
  /// result is empty if there is no such object.
  [[nodiscard]] std::vector<Found> under(std::string_view root) const;

  /// Returns the variables that Keras 3 optimizers list as trainable, whether or not another object
  /// holds them too.
  [[nodiscard]] std::vector<Found> trained() const;

 private:
  struct Child {
    std::string name;
    size_t node;
  };
  struct Node {
    std::vector<Child> children;
    std::vector<std::pair<std::string, std::string>> attributes;  // Name and key.
    bool is_optimizer = false;
  };

  [[nodiscard]] const Child* child(size_t node, std::string_view name) const;
  [[nodiscard]] std::vector<Found> walk(std::vector<Child> starts) const;

  std::vector<Node> nodes_;
};

}  // namespace ckavg::tensorflow
