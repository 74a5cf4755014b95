#include <limits>
#include <optional>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/bytes.h"
#include "codec/pickle.h"
#include "codec/pickle_memo.h"
#include "codec/pickle_opcodes.h"

namespace ckavg::pickle {
namespace {

// Stores every object. Picklers number objects as they write them, so a valid key cannot be much
// larger than the number of bytes read so far.
class WholeMemo final : public Memo {
 public:
  explicit WholeMemo(const Graph& graph) : ids_(graph.memory()) {}

  bool remember(uint32_t key, Id id, size_t position) override {
    if (key > position + 256) return false;
    while (ids_.size() <= key) ids_.push_back(kUndefined);
    Id& stored = key + size_t{1} == ids_.size() ? ids_.back() : ids_[key];
    count_ += stored == kUndefined ? 1U : 0U;
    stored = id;
    return true;
  }

  [[nodiscard]] uint32_t next_key() const override { return count_; }

  std::optional<Id> recall(uint32_t key, ByteReader& /*in*/, size_t /*start*/) override {
    if (key >= ids_.size() || ids_[key] == kUndefined) return std::nullopt;
    return ids_[key];
  }

 private:
  static constexpr Id kUndefined = std::numeric_limits<Id>::max();

  std::pmr::deque<Id> ids_;
  uint32_t count_ = 0;
};

class Reader {
 public:
  Reader(Graph& graph, Memo& memo)
      : graph_(graph), memo_(memo), in_(graph.source(), "the pickle") {}

  size_t run() && {
    for (Opcode opcode = next_opcode(); opcode != Opcode::stop; opcode = next_opcode()) {
      if (!read_atom(opcode) && !read_object(opcode) && !read_update(opcode) &&
          !read_bookkeeping(opcode)) {
        reject(fmt::format("opcode 0x{:02x} is not one that protocols 2 to 5 write to a file",
                           static_cast<int>(opcode)));
      }
    }
    graph_.root = pop();
    return in_.position();
  }

 private:
  Opcode next_opcode() {
    start_ = in_.position();
    return in_.read<Opcode>();
  }

  bool read_atom(Opcode opcode) {
    switch (opcode) {
      case Opcode::none: push(graph_.add_none()); break;
      case Opcode::newtrue: push(graph_.add_boolean(true)); break;
      case Opcode::newfalse: push(graph_.add_boolean(false)); break;
      case Opcode::binint: push(graph_.add_integer(in_.read<int32_t>())); break;
      case Opcode::binint1: push(graph_.add_integer(in_.read<uint8_t>())); break;
      case Opcode::binint2: push(graph_.add_integer(in_.read<uint16_t>())); break;
      case Opcode::long1: push_long(counted<uint8_t>()); break;
      case Opcode::long4: push_long(counted<uint32_t>()); break;
      case Opcode::text_int:
      case Opcode::text_long: push_decimal(in_.line()); break;
      case Opcode::binfloat: push_real(__builtin_bswap64(in_.read<uint64_t>())); break;
      case Opcode::short_binunicode: push_string(Kind::text, counted<uint8_t>()); break;
      case Opcode::binunicode: push_string(Kind::text, counted<uint32_t>()); break;
      case Opcode::binunicode8: push_string(Kind::text, counted<uint64_t>()); break;
      case Opcode::short_binstring: push_string(Kind::python2_text, counted<uint8_t>()); break;
      case Opcode::binstring: push_string(Kind::python2_text, counted<uint32_t>()); break;
      case Opcode::short_binbytes: push_string(Kind::bytes, counted<uint8_t>()); break;
      case Opcode::binbytes: push_string(Kind::bytes, counted<uint32_t>()); break;
      case Opcode::binbytes8: push_string(Kind::bytes, counted<uint64_t>()); break;
      case Opcode::bytearray8: push_verbatim(in_.read<uint64_t>()); break;
      case Opcode::ext1: push_verbatim(1); break;
      case Opcode::ext2: push_verbatim(2); break;
      case Opcode::ext4: push_verbatim(4); break;
      case Opcode::global: push(read_global()); break;
      case Opcode::stack_global: push_stack_global(); break;
      default: return false;
    }
    return true;
  }

  bool read_object(Opcode opcode) {
    switch (opcode) {
      case Opcode::empty_list: build(Kind::list, 0); break;
      case Opcode::empty_dict: build(Kind::dict, 0); break;
      case Opcode::empty_set: build(Kind::set, 0); break;
      case Opcode::empty_tuple: build(Kind::tuple, 0); break;
      case Opcode::tuple1: build(Kind::tuple, 1); break;
      case Opcode::tuple2: build(Kind::tuple, 2); break;
      case Opcode::tuple3: build(Kind::tuple, 3); break;
      case Opcode::tuple: build(Kind::tuple, close_mark()); break;
      case Opcode::frozenset: build(Kind::frozen_set, close_mark()); break;
      case Opcode::reduce: build(Kind::call, 2); break;
      case Opcode::newobj: build(Kind::new_object, 2); break;
      case Opcode::newobj_ex: build(Kind::new_object, 3); break;
      case Opcode::binpersid: build(Kind::persistent_id, 1); break;
      case Opcode::obj:
      case Opcode::inst: push_old_instance(opcode); break;
      default: return false;
    }
    return true;
  }

  bool read_update(Opcode opcode) {
    switch (opcode) {
      case Opcode::append: update(Update::Op::append, 1); break;
      case Opcode::appends: update(Update::Op::append, close_mark()); break;
      case Opcode::setitem: update(Update::Op::set_item, 2); break;
      case Opcode::setitems: update(Update::Op::set_item, close_mark()); break;
      case Opcode::additems: update(Update::Op::add, close_mark()); break;
      case Opcode::build: update(Update::Op::set_state, 1); break;
      default: return false;
    }
    return true;
  }

  bool read_bookkeeping(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto: read_protocol(); break;
      case Opcode::frame: in_.read<uint64_t>(); break;
      case Opcode::mark: marks_.push_back(static_cast<uint32_t>(stack_.size())); break;
      case Opcode::pop: discard_top(); break;
      case Opcode::pop_mark: drop(close_mark()); break;
      case Opcode::dup: push(top()); break;
      case Opcode::binput: remember(in_.read<uint8_t>()); break;
      case Opcode::long_binput: remember(in_.read<uint32_t>()); break;
      case Opcode::memoize: remember(memo_.next_key()); break;
      case Opcode::binget: recall(in_.read<uint8_t>()); break;
      case Opcode::long_binget: recall(in_.read<uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  void read_protocol() {
    graph_.protocol = in_.read<uint8_t>();
    if (graph_.protocol < 2 || graph_.protocol > 5) {
      fail(ErrorKind::unsupported, "the pickle has protocol {}, and ckavg reads 2 to 5",
           graph_.protocol);
    }
  }

  template <typename Length>
  std::string_view counted() {
    return in_.take(in_.read<Length>());
  }

  void push_string(Kind kind, std::string_view text) { push(graph_.add_string(kind, text)); }

  void push_verbatim(uint64_t unread) {
    in_.take(unread);
    push_string(Kind::verbatim, in_.since(start_));
  }

  void push_real(uint64_t bits) { push(graph_.add_number(Kind::real, static_cast<int64_t>(bits))); }

  void push_long(std::string_view twos_complement) {
    if (twos_complement.size() > sizeof(int64_t)) {
      push_verbatim(0);
      return;
    }
    const bool negative =
        !twos_complement.empty() && static_cast<uint8_t>(twos_complement.back()) >= 0x80;
    int64_t value = negative ? -1 : 0;
    twos_complement.copy(reinterpret_cast<char*>(&value), sizeof value);
    push(graph_.add_integer(value));
  }

  // Python 2 wrote integers beyond 32 bits as text, even at protocol 2.
  void push_decimal(std::string_view digits) {
    const std::optional<int64_t> value = parse_integer(digits);
    if (!value) {
      push_verbatim(0);
    } else if (digits == "00" || digits == "01") {
      push(graph_.add_boolean(*value == 1));
    } else {
      push(graph_.add_integer(*value));
    }
  }

  Id add_global(std::string_view module, std::string_view name) {
    for (const std::string_view part : {module, name}) {
      if (part.size() > Graph::kLongestName || contains(part, "\n")) reject(kNoProperName);
    }
    return graph_.add_global(module, name);
  }

  Id read_global() {
    const std::string_view module = in_.line();
    return add_global(module, in_.line());
  }

  void push_stack_global() {
    const Node& name = graph_[pop()];
    const Node& module = graph_[pop()];
    if (!module.is_text() || !name.is_text()) reject(kNoProperName);
    push(add_global(module.text(), name.text()));
  }

  void push_old_instance(Opcode opcode) {
    size_t count = close_mark();
    if (opcode == Opcode::inst) {
      stack_.insert(stack_.end() - static_cast<ptrdiff_t>(count++), read_global());
    }
    if (count == 0) reject("an instance has no class");
    build(Kind::old_instance, count);
  }

  // Replaces the top `count` objects on the stack with a new object that has them as its parts.
  void build(Kind kind, size_t count) {
    const Id made = graph_.add_object(kind, operands(count));
    drop(count);
    push(made);
  }

  // Pops the top `count` objects, and records them as updates of the object below them.
  void update(Update::Op op, size_t count) {
    const size_t step = op == Update::Op::set_item ? 2 : 1;
    if (count % step != 0) reject("a key has no value");
    const std::span<const Id> ids = operands(count + 1);
    if (graph_[ids.front()].kind() == Kind::tuple) reject("a tuple is changed");
    if (graph_[ids.front()].kind() == Kind::folded) reject("an object is changed after its state");
    std::pmr::vector<Update>& updates = graph_.edit_updates(ids.front());
    if (updates.empty()) updates.reserve(count / step);
    for (size_t i = 1; i < ids.size(); i += step) {
      updates.push_back({op, ids[i], ids[i + step - 1]});
    }
    drop(count);
  }

  // Handles POP. Python writes a reducer's state setter as the call setter(object, state), followed
  // by a POP. Such a call is recorded as an update of the object, since the state would otherwise
  // be lost.
  void discard_top() {
    const Id dropped = pop();
    if (graph_[dropped].kind() != Kind::call || available() == 0) return;
    const std::span<const Id> arguments = graph_[graph_[dropped].parts()[1]].parts();
    if (arguments.size() != 2 || arguments[0] != top()) return;
    push(dropped);
    update(Update::Op::call_setter, 1);
  }

  void remember(uint32_t key) {
    if (!memo_.remember(key, top(), in_.position())) reject("an object has an impossible number");
  }

  void recall(uint32_t key) {
    const std::optional<Id> id = memo_.recall(key, in_, start_);
    if (!id) reject("it refers to an object that it has not defined");
    push(*id);
  }

  [[nodiscard]] size_t available() const {
    return stack_.size() - (marks_.empty() ? 0 : marks_.back());
  }

  std::span<const Id> operands(size_t count) {
    if (available() < count) reject("an opcode lacks its operands");
    return std::span(stack_).last(count);
  }

  void push(Id id) { stack_.push_back(id); }
  void drop(size_t count) { stack_.resize(stack_.size() - count); }
  Id top() { return operands(1).front(); }

  Id pop() {
    const Id popped = top();
    drop(1);
    return popped;
  }

  // Removes the last mark, and returns how many objects were pushed after that mark.
  size_t close_mark() {
    if (marks_.empty()) reject("an opcode needs a MARK, but none is open");
    const size_t count = available();
    marks_.pop_back();
    return count;
  }

  [[noreturn]] void reject(std::string_view reason) const {
    fail(ErrorKind::corrupt, "the pickle is damaged at byte {}: {}", start_, reason);
  }

  static constexpr std::string_view kNoProperName = "a class has no proper name";

  Graph& graph_;
  Memo& memo_;
  ByteReader in_;
  size_t start_ = 0;  // The offset of the current opcode.
  // These containers use the graph's memory, so that one limit bounds everything that a pickle can
  // make the reader allocate.
  std::pmr::vector<Id> stack_{graph_.memory()};
  std::pmr::vector<uint32_t> marks_{graph_.memory()};
};

}  // namespace

size_t read_into(Graph& graph, Memo& memo) {
  limits::kPickleBytes.check(graph.source().size());
  return Reader(graph, memo).run();
}

Parsed read(std::string bytes, const Limit& limit) {
  Parsed parsed{Graph(std::move(bytes), limit)};
  WholeMemo memo(parsed.graph);
  parsed.size = read_into(parsed.graph, memo);
  return parsed;
}

}  // namespace ckavg::pickle
