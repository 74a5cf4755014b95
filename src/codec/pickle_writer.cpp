#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/limits.h"
#include "codec/bytes.h"
#include "codec/pickle.h"
#include "codec/pickle_folding.h"
#include "codec/pickle_opcodes.h"

namespace ckavg::pickle {
namespace {

// The pickle so far. A folded object is written by a Writer of its own, to the same output.
struct Output {
  std::string bytes;
  uint32_t remembered = 0;
};

class Writer {
 public:
  // `references` has each node's reference count.
  Writer(const Graph& graph, std::vector<uint32_t> references, Output& output)
      : graph_(graph),
        references_(std::move(references)),
        memo_(graph.size(), kUnwritten),
        remembered_(output.remembered),
        out_(output.bytes) {}

  // If set, is called for each node first, and returns whether it has written the node itself.
  std::function<bool(Id, size_t depth)> intercept;

  void write_pickle() {
    emit<uint8_t>(Opcode::proto, graph_.protocol);
    write(graph_.root, 0);
    emit(Opcode::stop);
  }

  void write(Id id, size_t depth) {
    if (intercept && intercept(id, depth)) return;
    if (recall(id)) return;
    limits::kPickleDepth.check(depth);
    const Node& node = graph_[id];
    const bool marked = node.kind() == Kind::frozen_set || node.kind() == Kind::old_instance ||
                        (node.kind() == Kind::tuple && node.parts().size() > 3);
    if (marked) emit(Opcode::mark);
    for (const Id part : node.parts()) write(part, depth + 1);

    // Writing the parts has already built this node, through a cycle. Drop the parts from the
    // stack, and fetch the node from the memo.
    if (memo_[id] != kUnwritten) {
      const Opcode drop = marked ? Opcode::pop_mark : Opcode::pop;
      out_.append(marked ? 1 : node.parts().size(), static_cast<char>(drop));
      recall(id);
      return;
    }
    construct(node);
    // A node with updates is memoised even if it has only one reference, because the updates can
    // lead back to the node through a parent that is not yet built.
    if (references_[id] > 1 || !node.updates().empty()) remember(id);
    write_updates(node.updates(), depth + 1);
  }

 private:
  void construct(const Node& node) {
    switch (node.kind()) {
      case Kind::none: emit(Opcode::none); break;
      case Kind::boolean: emit(node.number() != 0 ? Opcode::newtrue : Opcode::newfalse); break;
      case Kind::integer: write_integer(node.number()); break;
      case Kind::real:
        emit<uint64_t>(Opcode::binfloat, __builtin_bswap64(static_cast<uint64_t>(node.number())));
        break;
      case Kind::text: write_counted<uint32_t>(Opcode::binunicode, node.text()); break;
      case Kind::python2_text: write_python2_text(node.text()); break;
      case Kind::bytes: write_counted<uint32_t>(Opcode::binbytes, node.text()); break;
      case Kind::verbatim: out_ += node.text(); break;
      case Kind::folded: throw std::logic_error("a folded object is written without its pickle");
      case Kind::global:
        emit(Opcode::global);
        out_.append(node.module()).append("\n").append(node.name()).append("\n");
        break;
      case Kind::tuple: emit(tuple_opcode(node.parts().size())); break;
      case Kind::frozen_set: emit(Opcode::frozenset); break;
      case Kind::list: emit(Opcode::empty_list); break;
      case Kind::dict: emit(Opcode::empty_dict); break;
      case Kind::set: emit(Opcode::empty_set); break;
      case Kind::call: emit(Opcode::reduce); break;
      case Kind::new_object:
        emit(node.parts().size() == 2 ? Opcode::newobj : Opcode::newobj_ex);
        break;
      case Kind::old_instance: emit(Opcode::obj); break;
      case Kind::persistent_id: emit(Opcode::binpersid); break;
    }
  }

  void write_updates(std::span<const Update> updates, size_t depth) {
    while (!updates.empty()) {
      const Update::Op op = updates.front().op;
      const bool batched = op != Update::Op::set_state && op != Update::Op::call_setter;
      size_t count = 1;
      while (batched && count < updates.size() && updates[count].op == op) ++count;
      if (batched) emit(Opcode::mark);
      for (const Update& update : updates.first(count)) {
        if (op == Update::Op::set_item) write(update.key, depth);
        write(update.value, depth);
      }
      emit(update_opcode(op));
      updates = updates.subspan(count);
    }
  }

  static Opcode update_opcode(Update::Op op) {
    switch (op) {
      case Update::Op::append: return Opcode::appends;
      case Update::Op::set_item: return Opcode::setitems;
      case Update::Op::add: return Opcode::additems;
      case Update::Op::set_state: return Opcode::build;
      case Update::Op::call_setter: break;
    }
    return Opcode::pop;
  }

  static Opcode tuple_opcode(size_t size) {
    switch (size) {
      case 0: return Opcode::empty_tuple;
      case 1: return Opcode::tuple1;
      case 2: return Opcode::tuple2;
      case 3: return Opcode::tuple3;
      default: return Opcode::tuple;
    }
  }

  void write_integer(int64_t value) {
    if (std::in_range<uint8_t>(value)) {
      emit<uint8_t>(Opcode::binint1, value);
    } else if (std::in_range<uint16_t>(value)) {
      emit<uint16_t>(Opcode::binint2, value);
    } else if (std::in_range<int32_t>(value)) {
      emit<int32_t>(Opcode::binint, value);
    } else {
      emit<uint8_t>(Opcode::long1, sizeof value);
      put<int64_t>(out_, value);
    }
  }

  void write_python2_text(std::string_view text) {
    if (std::in_range<uint8_t>(text.size())) {
      write_counted<uint8_t>(Opcode::short_binstring, text);
    } else {
      write_counted<uint32_t>(Opcode::binstring, text);
    }
  }

  template <typename Length>
  void write_counted(Opcode opcode, std::string_view text) {
    emit<Length>(opcode, text.size());
    out_ += text;
  }

  void remember(Id id) {
    memo_[id] = remembered_++;
    write_memo_key(memo_[id], Opcode::binput, Opcode::long_binput);
  }

  bool recall(Id id) {
    if (memo_[id] == kUnwritten) return false;
    write_memo_key(memo_[id], Opcode::binget, Opcode::long_binget);
    return true;
  }

  void write_memo_key(uint32_t key, Opcode short_form, Opcode long_form) {
    if (std::in_range<uint8_t>(key)) {
      emit<uint8_t>(short_form, key);
    } else {
      emit<uint32_t>(long_form, key);
    }
  }

  void emit(Opcode opcode) { out_ += static_cast<char>(opcode); }

  template <typename Field>
  void emit(Opcode opcode, auto argument) {
    emit(opcode);
    put<Field>(out_, argument);
  }

  static constexpr uint32_t kUnwritten = std::numeric_limits<uint32_t>::max();

  const Graph& graph_;
  std::vector<uint32_t> references_;
  std::vector<uint32_t> memo_;  // Each node's memo key, or kUnwritten.
  uint32_t& remembered_;
  std::string& out_;
};

}  // namespace

std::string write(const Graph& graph) {
  Output output;
  Writer(graph, graph.count_references(), output).write_pickle();
  return std::move(output.bytes);
}

std::string write(const FoldedPickle& pickle, const EditFolded& edit) {
  const Graph& graph = pickle.graph;
  std::vector<uint32_t> references = graph.count_references();
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].kind() != Kind::folded || references[id] == 0) continue;
    pickle.for_each_borrowed(id, [&](Id atom) { references[atom] += references[id]; });
  }
  Output output;
  // Growing would briefly hold the bytes twice. Memory that is reserved but unused costs nothing.
  output.bytes.reserve(2 * graph.source().size());
  Writer whole(graph, std::move(references), output);
  whole.intercept = [&](Id folded, size_t depth) {
    if (graph[folded].kind() != Kind::folded) return false;
    Unfolded object = pickle.unfold(folded);
    edit(folded, object.graph);
    Writer own(object.graph, object.graph.count_references(), output);
    own.intercept = [&](Id id, size_t own_depth) {
      const auto borrowed = std::ranges::find(object.borrowed, id, &std::pair<Id, Id>::first);
      if (borrowed == object.borrowed.end()) return false;
      whole.write(borrowed->second, own_depth);
      return true;
    };
    own.write(object.graph.root, depth);
    return true;
  };
  whole.write_pickle();
  return std::move(output.bytes);
}

}  // namespace ckavg::pickle
