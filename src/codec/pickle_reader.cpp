#include <optional>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "codec/bytes.h"
#include "codec/pickle.h"
#include "codec/pickle_opcodes.h"

namespace ckavg::pickle {
namespace {

class Reader {
 public:
  explicit Reader(std::string_view bytes) : in_(bytes, "the pickle") {}

  Parsed run() && {
    for (Opcode opcode = next_opcode(); opcode != Opcode::stop; opcode = next_opcode()) {
      if (!read_atom(opcode) && !read_object(opcode) && !read_update(opcode) &&
          !read_bookkeeping(opcode)) {
        reject(fmt::format("opcode 0x{:02x} is not one that protocols 2 to 5 write to a file",
                           static_cast<int>(opcode)));
      }
    }
    graph_.root = pop();
    return {std::move(graph_), in_.position()};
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
      case Opcode::empty_list: push_node(Kind::list, {}); break;
      case Opcode::empty_dict: push_node(Kind::dict, {}); break;
      case Opcode::empty_set: push_node(Kind::set, {}); break;
      case Opcode::empty_tuple: push_node(Kind::tuple, {}); break;
      case Opcode::tuple1: push_node(Kind::tuple, pop_many(1)); break;
      case Opcode::tuple2: push_node(Kind::tuple, pop_many(2)); break;
      case Opcode::tuple3: push_node(Kind::tuple, pop_many(3)); break;
      case Opcode::tuple: push_node(Kind::tuple, pop_to_mark()); break;
      case Opcode::frozenset: push_node(Kind::frozen_set, pop_to_mark()); break;
      case Opcode::reduce: push_node(Kind::call, pop_many(2)); break;
      case Opcode::newobj: push_node(Kind::new_object, pop_many(2)); break;
      case Opcode::newobj_ex: push_node(Kind::new_object, pop_many(3)); break;
      case Opcode::binpersid: push_node(Kind::persistent_id, pop_many(1)); break;
      case Opcode::obj:
      case Opcode::inst: push_old_instance(opcode); break;
      default: return false;
    }
    return true;
  }

  bool read_update(Opcode opcode) {
    switch (opcode) {
      case Opcode::append: update(Update::Op::append, pop_many(1)); break;
      case Opcode::appends: update(Update::Op::append, pop_to_mark()); break;
      case Opcode::setitem: update(Update::Op::set_item, pop_many(2)); break;
      case Opcode::setitems: update(Update::Op::set_item, pop_to_mark()); break;
      case Opcode::additems: update(Update::Op::add, pop_to_mark()); break;
      case Opcode::build: update(Update::Op::set_state, pop_many(1)); break;
      default: return false;
    }
    return true;
  }

  bool read_bookkeeping(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto: read_protocol(); break;
      case Opcode::frame: in_.read<uint64_t>(); break;
      case Opcode::mark: marks_.push_back(stack_.size()); break;
      case Opcode::pop: discard_top(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::dup: push(top()); break;
      case Opcode::binput: remember(in_.read<uint8_t>()); break;
      case Opcode::long_binput: remember(in_.read<uint32_t>()); break;
      case Opcode::memoize: remember(static_cast<uint32_t>(memo_.size())); break;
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

  void push_string(Kind kind, std::string_view text) {
    push(graph_.add({.kind = kind, .text = std::string(text)}));
  }

  void push_verbatim(uint64_t unread) {
    in_.take(unread);
    push_string(Kind::verbatim, in_.since(start_));
  }

  void push_real(uint64_t bits) {
    push(graph_.add({.kind = Kind::real, .number = static_cast<int64_t>(bits)}));
  }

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

  Id read_global() {
    const std::string_view module = in_.line();
    return graph_.add_global(module, in_.line());
  }

  void push_stack_global() {
    const Node& name = graph_[pop()];
    const Node& module = graph_[pop()];
    // The strings may come from the memo, so without a bound a small file could fill the memory.
    for (const Node* part : {&module, &name}) {
      if (!part->is_text() || part->text.size() > 1000 || contains(part->text, "\n")) {
        reject("a class has no proper name");
      }
    }
    push(graph_.add_global(module.text, name.text));
  }

  void push_old_instance(Opcode opcode) {
    std::vector<Id> parts = pop_to_mark();
    if (opcode == Opcode::inst) parts.insert(parts.begin(), read_global());
    if (parts.empty()) reject("an instance has no class");
    push_node(Kind::old_instance, std::move(parts));
  }

  void update(Update::Op op, const std::vector<Id>& values) {
    const size_t step = op == Update::Op::set_item ? 2 : 1;
    if (values.size() % step != 0) reject("a key has no value");
    Node& target = graph_[top()];
    if (target.kind == Kind::tuple) reject("a tuple is changed");
    for (size_t i = 0; i < values.size(); i += step) {
      target.updates.push_back({op, values[i], values[i + step - 1]});
    }
  }

  // A reducer's state setter is written as setter(object, state) and popped. It must not be lost.
  void discard_top() {
    const Id dropped = pop();
    if (graph_[dropped].kind != Kind::call || available() == 0) return;
    const std::vector<Id>& arguments = graph_[graph_[dropped].parts[1]].parts;
    if (arguments.size() == 2 && arguments[0] == top()) update(Update::Op::call_setter, {dropped});
  }

  void remember(uint32_t key) {
    if (memo_.size() >= kMaxNodes) reject("the memo is impossibly large");
    memo_[key] = top();
  }

  void recall(uint32_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) reject("it refers to an object that it has not defined");
    push(found->second);
  }

  void push(Id id) {
    if (stack_.size() + marks_.size() >= kMaxNodes) reject("the stack is impossibly deep");
    stack_.push_back(id);
  }

  void push_node(Kind kind, std::vector<Id> parts) {
    push(graph_.add({.kind = kind, .parts = std::move(parts)}));
  }

  [[nodiscard]] size_t available() const {
    return stack_.size() - (marks_.empty() ? 0 : marks_.back());
  }

  Id top() {
    if (available() == 0) reject("an opcode lacks its operands");
    return stack_.back();
  }

  Id pop() { return pop_many(1).front(); }

  std::vector<Id> pop_many(size_t count) {
    if (available() < count) reject("an opcode lacks its operands");
    std::vector<Id> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<Id> pop_to_mark() {
    if (marks_.empty()) reject("a sequence ends that did not start");
    std::vector<Id> popped = pop_many(available());
    marks_.pop_back();
    return popped;
  }

  [[noreturn]] void reject(std::string_view reason) const {
    fail(ErrorKind::corrupt, "the pickle is damaged at byte {}: {}", start_, reason);
  }

  ByteReader in_;
  size_t start_ = 0;  // Of the current opcode.
  Graph graph_;
  std::vector<Id> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Id> memo_;
};

}  // namespace

Parsed read(std::string_view bytes) { return Reader(bytes).run(); }

}  // namespace ckavg::pickle
