// Reads and writes Python pickles as plain data. Reading produces an inert graph, in which a class
// is only a name and a call is only a node: nothing is imported or run. Writing produces a pickle
// that builds the same objects.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"

namespace ckavg::pickle {

using Id = uint32_t;

/// The type of a node. Each comment names the accessor of `Node` that has the content. `Node`
/// relies on the order: first the kinds with a `number`, then the kinds with a `text`, then the
/// containers.
enum class Kind : uint8_t {
  none,
  boolean,        ///< `number`
  integer,        ///< `number`
  real,           ///< `number` holds the bits of a double
  text,           ///< `text`
  python2_text,   ///< `text`, which need not be UTF-8
  bytes,          ///< `text`
  verbatim,       ///< `text` is an opcode and its argument: a big integer, a bytearray...
  folded,         ///< `text` is the opcodes that build an object: see pickle_folding.h
  global,         ///< `text` is the module, a dot and the name
  tuple,          ///< `parts`
  frozen_set,     ///< `parts`
  list,           ///< `updates`
  dict,           ///< `updates`
  set,            ///< `updates`
  call,           ///< `parts` are a callable and a tuple of arguments
  new_object,     ///< `parts` are a class, an argument tuple and optionally a keyword dict
  old_instance,   ///< `parts` are a Python 2 class and its arguments
  persistent_id,  ///< `parts` is the id
};

/// A mutation of an object that already exists, such as an append. Only updates can close a cycle.
struct Update {
  enum class Op : uint8_t {
    append,
    set_item,
    add,
    set_state,
    call_setter,  ///< `value` is a call that sets the state, and whose result is dropped
  };
  Op op;
  Id key;  ///< Only for set_item.
  Id value;
};

/// One Python object. Nodes are kept small, because a distributed checkpoint's metadata has tens of
/// millions. An accessor that does not apply to the node's kind returns 0 or an empty value.
class Node {
 public:
  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is_text() const { return kind_ == Kind::text || kind_ == Kind::python2_text; }
  [[nodiscard]] int64_t number() const { return kind_ < Kind::text ? number_ : 0; }
  [[nodiscard]] std::string_view text() const {
    return kind_ >= Kind::text && kind_ < Kind::tuple ? std::string_view(text_, size_) : "";
  }

  /// The module and the name of a global. Either may itself contain dots.
  [[nodiscard]] std::string_view module() const { return text().substr(0, module_size_); }
  [[nodiscard]] std::string_view name() const { return text().substr(module_size_ + 1U); }

  [[nodiscard]] std::span<const Id> parts() const { return const_cast<Node*>(this)->parts(); }
  std::span<Id> parts() {
    return kind_ >= Kind::tuple ? std::span(parts_, size_) : std::span<Id>();
  }

  [[nodiscard]] std::span<const Update> updates() const {
    return const_cast<Node*>(this)->updates();
  }
  std::span<Update> updates() { return updates_ != nullptr ? *updates_ : std::span<Update>(); }

  /// Calls `visit` with the id of each child, in the order in which a pickle stores the children.
  template <typename Visit>
  void for_each_child(const Visit& visit) const {
    for (const Id part : parts()) visit(part);
    for (const Update& update : updates()) {
      if (update.op == Update::Op::set_item) visit(update.key);
      visit(update.value);
    }
  }

  [[nodiscard]] bool has_children() const { return !parts().empty() || !updates().empty(); }

 private:
  friend class Graph;

  Kind kind_ = Kind::none;
  uint16_t module_size_ = 0;
  uint32_t size_ = 0;  // The length of the text, or the number of parts.
  union {
    int64_t number_ = 0;
    const char* text_;
    Id* parts_;
  };
  std::pmr::vector<Update>* updates_ = nullptr;
};

/// The objects of one pickle. A graph owns its nodes and all the memory that they point to.
/// References to nodes stay valid when more nodes are added.
class Graph {
 public:
  /// The maximum length of a global's module or name.
  static constexpr size_t kLongestName = 1000;

  /// Node text that lies within `source` is referenced and not copied. All other memory counts
  /// towards `limit`.
  explicit Graph(std::string source = {}, const Limit& limit = limits::kPickleGraph);
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) = delete;
  ~Graph();

  Id root = 0;
  int protocol = 2;

  [[nodiscard]] size_t size() const { return nodes_->size(); }
  const Node& operator[](Id id) const { return (*nodes_)[id]; }
  Node& operator[](Id id) { return (*nodes_)[id]; }

  [[nodiscard]] std::string_view source() const;

  /// Returns an allocator whose memory lasts as long as the graph and counts towards the graph's
  /// limit.
  [[nodiscard]] std::pmr::memory_resource* memory() const;

  Id add_number(Kind kind, int64_t number);
  Id add_string(Kind kind, std::string_view text);
  Id add_object(Kind kind, std::span<const Id> parts = {});
  Id add_global(std::string_view module, std::string_view name);

  Id add_none() { return add_number(Kind::none, 0); }
  Id add_boolean(bool value) { return add_number(Kind::boolean, value ? 1 : 0); }
  Id add_integer(int64_t value) { return add_number(Kind::integer, value); }
  Id add_text(std::string_view value) { return add_string(Kind::text, value); }
  Id add_tuple(std::span<const Id> elements) { return add_object(Kind::tuple, elements); }
  Id add_call(Id callable, Id arguments);
  Id add_ordered_dict();

  /// Adds a shallow copy of a node. The copy has the same children, and can be edited without
  /// affecting the original.
  Id add_copy(Id original);

  /// Adds a number, a text or a global of another graph, which must outlive this graph.
  Id add_borrowed(const Node& atom);

  /// Returns a node's updates for adding or removing. Doing so may invalidate spans from
  /// `Node::updates`.
  std::pmr::vector<Update>& edit_updates(Id id);
  void set_item(Id mapping, std::string_view key, Id value);

  /// Turns a dict into an OrderedDict with the same items.
  void make_ordered(Id dict);

  /// Returns "module.name" for a global, and an empty string for any other node.
  [[nodiscard]] std::string_view global_name(Id id) const;

  /// Returns "module.name" of the function or class that is called to make an object. Returns an
  /// empty string if the node is not made by a call to a global.
  [[nodiscard]] std::string_view maker_name(Id id) const;

  /// Returns each node's reference count, counting only references from reachable nodes. The root
  /// starts with a count of 1. A count of 0 means that the node is unreachable.
  [[nodiscard]] std::vector<uint32_t> count_references() const;

 private:
  class Arena;

  Id add(const Node& node);

  std::unique_ptr<Arena> arena_;
  std::pmr::deque<Node>* nodes_;
};

struct Parsed {
  Graph graph;
  size_t size = 0;  ///< How many bytes the pickle took.
};

/// Reads the pickle at the start of `bytes`, of protocol 2 to 5. Throws EndOfBytes if the pickle
/// continues past the end of `bytes`.
Parsed read(std::string bytes, const Limit& limit = limits::kPickleGraph);

/// Pickles the nodes that are reachable from the root. Uses only the opcodes that those nodes'
/// kinds and the graph's protocol require, so a file that torch.load accepted with `weights_only`
/// is still accepted after a rewrite.
std::string write(const Graph& graph);

}  // namespace ckavg::pickle
