#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>
#include <utility>

#include "codec/pickle.h"

namespace ckavg::pickle {

// A bump allocator. No object is freed or destroyed individually, so building a graph and dropping
// a graph are both quick.
class Graph::Arena final : public std::pmr::memory_resource {
 public:
  Arena(std::string bytes, const Limit& limit) : source(std::move(bytes)), allowance_(limit) {}

  template <typename Element>
  Element* copy(std::span<const Element> elements) {
    if (elements.empty()) return nullptr;
    Element* copied = std::pmr::polymorphic_allocator<Element>(this).allocate(elements.size());
    std::ranges::copy(elements, copied);
    return copied;
  }

  template <typename Container>
  Container* make() {
    return std::pmr::polymorphic_allocator<>(this).new_object<Container>();
  }

  const std::string source;

 private:
  static constexpr size_t kSmallestBlock = size_t{4} << 10U;
  static constexpr size_t kLargestBlock = size_t{64} << 10U;

  // std::pmr::monotonic_buffer_resource will not do: its blocks keep growing, and so would
  // overshoot the limit.
  void* do_allocate(size_t size, size_t alignment) override {
    if (size > kLargestBlock / 8) return add_block(size);
    if (std::align(alignment, size, free_, room_) == nullptr) {
      room_ = std::max(size, blocks_.empty() ? kSmallestBlock : kLargestBlock);
      free_ = add_block(room_);
    }
    room_ -= size;
    return std::exchange(free_, static_cast<char*>(free_) + size);
  }

  void do_deallocate(void* /*memory*/, size_t /*size*/, size_t /*alignment*/) override {}

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  void* add_block(size_t size) {
    allowance_.spend(size);
    return blocks_.emplace_back(std::make_unique_for_overwrite<Block>(size)).get();
  }

  using Block = char[];  // NOLINT(modernize-avoid-c-arrays): a vector would zero it.

  Allowance allowance_;
  std::vector<std::unique_ptr<Block>> blocks_;
  void* free_ = nullptr;
  size_t room_ = 0;
};

Graph::Graph(std::string source, const Limit& limit)
    : arena_(std::make_unique<Arena>(std::move(source), limit)),
      nodes_(arena_->make<std::pmr::deque<Node>>()) {}

Graph::Graph(Graph&&) noexcept = default;
Graph::~Graph() = default;

std::string_view Graph::source() const { return arena_->source; }

std::pmr::memory_resource* Graph::memory() const { return arena_.get(); }

Id Graph::add(const Node& node) {
  nodes_->push_back(node);
  return static_cast<Id>(nodes_->size() - 1);
}

Id Graph::add_number(Kind kind, int64_t number) {
  Node node;
  node.kind_ = kind;
  node.number_ = number;
  return add(node);
}

Id Graph::add_string(Kind kind, std::string_view text) {
  const std::string_view own = source();
  const bool in_source = std::less_equal()(own.data(), text.data()) &&
                         std::less()(text.data(), own.data() + own.size());
  Node node;
  node.kind_ = kind;
  node.size_ = static_cast<uint32_t>(text.size());
  node.text_ = in_source ? text.data() : arena_->copy<char>(text);
  return add(node);
}

Id Graph::add_object(Kind kind, std::span<const Id> parts) {
  Node node;
  node.kind_ = kind;
  node.size_ = static_cast<uint32_t>(parts.size());
  node.parts_ = arena_->copy(parts);
  return add(node);
}

Id Graph::add_global(std::string_view module, std::string_view name) {
  const Id id = add_string(Kind::global, std::string(module).append(".").append(name));
  (*this)[id].module_size_ = static_cast<uint16_t>(module.size());
  return id;
}

Id Graph::add_call(Id callable, Id arguments) {
  return add_object(Kind::call, std::array{callable, arguments});
}

Id Graph::add_ordered_dict() {
  const Id ordered_dict = add_global("collections", "OrderedDict");
  return add_call(ordered_dict, add_tuple({}));
}

Id Graph::add_copy(Id original) {
  const Node& from = (*this)[original];
  Node node = from;
  if (!from.parts().empty()) node.parts_ = arena_->copy(from.parts());
  node.updates_ = nullptr;
  const Id id = add(node);
  if (from.updates_ != nullptr) edit_updates(id) = *from.updates_;
  return id;
}

Id Graph::add_borrowed(const Node& atom) {
  if (atom.kind() >= Kind::tuple) throw std::logic_error("a container cannot be borrowed");
  Node node = atom;
  node.updates_ = nullptr;
  return add(node);
}

std::pmr::vector<Update>& Graph::edit_updates(Id id) {
  Node& node = (*this)[id];
  if (node.updates_ == nullptr) node.updates_ = arena_->make<std::pmr::vector<Update>>();
  return *node.updates_;
}

void Graph::set_item(Id mapping, std::string_view key, Id value) {
  edit_updates(mapping).push_back({Update::Op::set_item, add_text(key), value});
}

void Graph::make_ordered(Id dict) {
  Node ordered = (*this)[add_ordered_dict()];
  ordered.updates_ = (*this)[dict].updates_;
  (*this)[dict] = ordered;
}

std::string_view Graph::global_name(Id id) const {
  const Node& node = (*this)[id];
  return node.kind() == Kind::global ? node.text() : "";
}

std::string_view Graph::maker_name(Id id) const {
  const Node& node = (*this)[id];
  const bool made = node.kind() == Kind::call || node.kind() == Kind::new_object ||
                    node.kind() == Kind::old_instance;
  return made ? global_name(node.parts().front()) : "";
}

std::vector<uint32_t> Graph::count_references() const {
  std::vector<uint32_t> counts(size());
  std::vector<Id> pending = {root};
  counts[root] = 1;
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    (*this)[id].for_each_child([&](Id child) {
      if (counts[child]++ == 0) pending.push_back(child);
    });
  }
  return counts;
}

}  // namespace ckavg::pickle
