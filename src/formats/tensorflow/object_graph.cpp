#include "formats/tensorflow/object_graph.h"

#include <algorithm>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/protobuf.h"

namespace ckavg::tensorflow {

ObjectGraph::ObjectGraph(std::string_view bytes) {
  const std::vector<protobuf::Message> nodes = protobuf::Message(bytes).messages(1);
  if (nodes.empty()) fail(ErrorKind::corrupt, "its object graph is empty");
  for (const protobuf::Message& message : nodes) {
    Node& node = nodes_.emplace_back();
    for (const protobuf::Message& link : message.messages(1)) {
      if (link.field(1).value >= nodes.size()) {
        fail(ErrorKind::corrupt, "its object graph refers to an object that does not exist");
      }
      node.children.push_back({std::string(link.field(2).bytes), link.field(1).value});
    }
    for (const protobuf::Message& attribute : message.messages(2)) {
      node.attributes.emplace_back(attribute.field(1).bytes, attribute.field(3).bytes);
    }
    // An optimizer can have any name, but has slots or one of these counters.
    const auto has = [&](std::string_view name) {
      return child(nodes_.size() - 1, name) != nullptr;
    };
    node.is_optimizer = !message.messages(3).empty() || has("beta1_power") ||
                        (has("_iterations") && (has("_learning_rate") || has("_variables"))) ||
                        (has("iter") && (has("learning_rate") || has("decay")));
  }
  for (const Node& node : nodes_) {
    for (const Child& link : node.children) {
      if (is_one_of(link.name, {"optimizer", "_optimizer"})) nodes_[link.node].is_optimizer = true;
    }
  }
}

const ObjectGraph::Child* ObjectGraph::child(size_t node, std::string_view name) const {
  const auto found = std::ranges::find(nodes_[node].children, name, &Child::name);
  return found == nodes_[node].children.end() ? nullptr : &*found;
}

std::vector<ObjectGraph::Found> ObjectGraph::under(std::string_view root) const {
  size_t node = 0;
  for (const std::string& name : split(root, '/')) {
    if (name.empty()) continue;
    const Child* next = child(node, name);
    if (next == nullptr) return {};
    node = next->node;
  }
  return walk({{"", node}});
}

std::vector<ObjectGraph::Found> ObjectGraph::trained() const {
  std::vector<Child> lists;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    const Child* list = child(node, "_trainable_variables");
    if (list != nullptr && nodes_[node].is_optimizer) {
      lists.push_back({fmt::format("trained-{}", lists.size()), list->node});
    }
  }
  return walk(std::move(lists));
}

// Walks breadth first, as TensorFlow does when it names variables.
std::vector<ObjectGraph::Found> ObjectGraph::walk(std::vector<Child> starts) const {
  Allowance naming(limits::kNamingWork);
  std::vector<Child> queue = std::move(starts);
  std::vector<bool> seen(nodes_.size());
  for (const Child& start : queue) seen[start.node] = true;
  std::vector<Found> found;
  for (size_t i = 0; i < queue.size(); ++i) {
    const std::string path = std::move(queue[i].name);
    const auto below = [&](const std::string& name) {
      naming.spend(path.size() + name.size());
      return path.empty() ? name : path + '/' + name;
    };
    const Node& node = nodes_[queue[i].node];
    for (const auto& [name, key] : node.attributes) {
      const bool is_variable = name == "VARIABLE_VALUE";
      naming.spend(path.size());
      found.push_back({is_variable && !path.empty() ? path : below(name), key, is_variable});
    }
    for (const Child& link : node.children) {
      if (seen[link.node] || nodes_[link.node].is_optimizer) continue;
      seen[link.node] = true;
      queue.push_back({below(link.name), link.node});
    }
  }
  return found;
}

}  // namespace ckavg::tensorflow
