// The objects of a tf.train.Checkpoint. A variable is saved once, under its shortest path, which
// with Keras 3 leads through the optimizer. So keys do not tell what is a weight, and this does.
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
    std::string path;  ///< From where the walk began.
    std::string key;
    bool is_variable;  ///< Or else other state, such as a lookup table's.
  };

  explicit ObjectGraph(std::string_view bytes);

  /// What the object at `root` holds, without entering an optimizer. Empty if there is no such one.
  [[nodiscard]] std::vector<Found> under(std::string_view root) const;

  /// The variables that Keras 3 optimizers train, wherever else they may be.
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
