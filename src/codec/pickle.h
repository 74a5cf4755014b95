// Pickles as data. Reading gives an inert graph, in which a class is only a name and a call is only
// a node: nothing is imported or run. Writing gives a pickle that builds the same objects.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::pickle {

using Id = uint32_t;

/// How deeply objects may nest. Python's own pickler gives up long before.
constexpr size_t kMaxDepth = 2000;
/// How many objects a pickle may hold. A checkpoint has about twenty for each tensor.
constexpr size_t kMaxNodes = 20'000'000;
constexpr uint64_t kMaxBytes = uint64_t{1} << 31U;

enum class Kind : uint8_t {
  none,
  boolean,        ///< `number`
  integer,        ///< `number`
  real,           ///< `number` holds the bits of a double
  text,           ///< `text`
  python2_text,   ///< `text`, which need not be UTF-8
  bytes,          ///< `text`
  verbatim,       ///< `text` is an opcode and its argument: a big integer, a bytearray...
  global,         ///< `text` is the module, a newline and the name
  tuple,          ///< `parts`
  frozen_set,     ///< `parts`
  list,           ///< `updates`
  dict,           ///< `updates`
  set,            ///< `updates`
  call,           ///< `parts` are a callable and a tuple of arguments
  new_object,     ///< `parts` are a class, a tuple of arguments and perhaps a dict of them
  old_instance,   ///< `parts` are a Python 2 class and its arguments
  persistent_id,  ///< `parts` is the id
};

/// Something that is done to an object once it exists. Only updates can close a cycle.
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

struct Node {
  Kind kind = Kind::none;
  int64_t number = 0;
  std::string text;
  std::vector<Id> parts;
  std::vector<Update> updates;

  [[nodiscard]] bool is_text() const { return kind == Kind::text || kind == Kind::python2_text; }
};

/// References to nodes stay valid when more are added.
class Graph {
 public:
  Id root = 0;
  int protocol = 2;

  [[nodiscard]] size_t size() const { return nodes_.size(); }
  const Node& operator[](Id id) const { return nodes_[id]; }
  Node& operator[](Id id) { return nodes_[id]; }

  Id add(Node node);
  Id add_none() { return add({}); }
  Id add_boolean(bool value) { return add({.kind = Kind::boolean, .number = value ? 1 : 0}); }
  Id add_integer(int64_t value) { return add({.kind = Kind::integer, .number = value}); }
  Id add_text(std::string_view value);
  Id add_global(std::string_view module, std::string_view name);
  Id add_tuple(std::vector<Id> elements);
  Id add_call(Id callable, Id arguments);
  Id add_ordered_dict();
  void set_item(Id mapping, std::string_view key, Id value);

  /// "module.name" for a global, and otherwise empty.
  [[nodiscard]] std::string global_name(Id id) const;

  /// The name of the function or class that makes an object, and otherwise empty.
  [[nodiscard]] std::string maker_name(Id id) const;

  /// The nodes that a node refers to, in the order that they are written.
  [[nodiscard]] std::vector<Id> children(Id id) const;

  /// How many references lead to each node from `start`, which counts as one. 0 means unreachable.
  [[nodiscard]] std::vector<uint32_t> count_references(Id start) const;

 private:
  std::deque<Node> nodes_;
};

struct Parsed {
  Graph graph;
  size_t size = 0;  ///< How many bytes the pickle took.
};

/// Reads the pickle that starts `bytes`, of protocol 2 to 5. Throws EndOfBytes if it goes on.
Parsed read(std::string_view bytes);

/// Writes what the root reaches, with no opcode that the graph's kinds and protocol do not call
/// for, so that a file that `weights_only` accepted is still accepted.
std::string write(const Graph& graph);

}  // namespace ckavg::pickle
