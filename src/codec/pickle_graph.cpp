#include <algorithm>

#include "base/fail.h"
#include "codec/pickle.h"

namespace ckavg::pickle {

Id Graph::add(Node node) {
  if (nodes_.size() >= kMaxNodes) {
    fail(ErrorKind::unsupported, "the pickle holds more than the limit of {} objects", kMaxNodes);
  }
  nodes_.push_back(std::move(node));
  return static_cast<Id>(nodes_.size() - 1);
}

Id Graph::add_text(std::string_view value) {
  return add({.kind = Kind::text, .text = std::string(value)});
}

Id Graph::add_global(std::string_view module, std::string_view name) {
  return add({.kind = Kind::global, .text = fmt::format("{}\n{}", module, name)});
}

Id Graph::add_tuple(std::vector<Id> elements) {
  return add({.kind = Kind::tuple, .parts = std::move(elements)});
}

Id Graph::add_call(Id callable, Id arguments) {
  return add({.kind = Kind::call, .parts = {callable, arguments}});
}

Id Graph::add_ordered_dict() {
  const Id ordered_dict = add_global("collections", "OrderedDict");
  return add_call(ordered_dict, add_tuple({}));
}

void Graph::set_item(Id mapping, std::string_view key, Id value) {
  nodes_[mapping].updates.push_back({Update::Op::set_item, add_text(key), value});
}

std::string Graph::global_name(Id id) const {
  if (nodes_[id].kind != Kind::global) return {};
  std::string name = nodes_[id].text;
  std::ranges::replace(name, '\n', '.');
  return name;
}

std::string Graph::maker_name(Id id) const {
  const Node& node = nodes_[id];
  const bool made =
      node.kind == Kind::call || node.kind == Kind::new_object || node.kind == Kind::old_instance;
  return made ? global_name(node.parts.front()) : std::string();
}

std::vector<Id> Graph::children(Id id) const {
  std::vector<Id> found = nodes_[id].parts;
  for (const Update& update : nodes_[id].updates) {
    if (update.op == Update::Op::set_item) found.push_back(update.key);
    found.push_back(update.value);
  }
  return found;
}

std::vector<uint32_t> Graph::count_references(Id start) const {
  std::vector<uint32_t> counts(size());
  std::vector<Id> pending = {start};
  counts[start] = 1;
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    for (const Id child : children(id)) {
      if (counts[child]++ == 0) pending.push_back(child);
    }
  }
  return counts;
}

}  // namespace ckavg::pickle
