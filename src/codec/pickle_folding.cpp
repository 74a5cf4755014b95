#include "codec/pickle_folding.h"

#include <algorithm>
#include <limits>

#include "codec/pickle_memo.h"
#include "codec/pickle_opcodes.h"

namespace ckavg::pickle {
namespace {

using RecalledKeys = std::unordered_map<uint32_t, Id>;

constexpr Id kNotYetDefined = std::numeric_limits<Id>::max();

struct Token {
  Opcode opcode;
  uint32_t key = 0;  // Only for the opcodes that name a key of the memo.

  [[nodiscard]] bool recalls() const {
    return opcode == Opcode::binget || opcode == Opcode::long_binget;
  }
  [[nodiscard]] bool remembers() const {
    return opcode == Opcode::binput || opcode == Opcode::long_binput || opcode == Opcode::memoize;
  }
};

// Reads one opcode, and skips its argument.
Token next_token(ByteReader& in) {
  const auto opcode = in.read<Opcode>();
  switch (opcode) {
    case Opcode::binget:
    case Opcode::binput: return {opcode, in.read<uint8_t>()};
    case Opcode::long_binget:
    case Opcode::long_binput: return {opcode, in.read<uint32_t>()};
    case Opcode::proto:
    case Opcode::binint1:
    case Opcode::ext1: in.take(1); break;
    case Opcode::binint2:
    case Opcode::ext2: in.take(2); break;
    case Opcode::binint:
    case Opcode::ext4: in.take(4); break;
    case Opcode::binfloat:
    case Opcode::frame: in.take(8); break;
    case Opcode::long1:
    case Opcode::short_binunicode:
    case Opcode::short_binstring:
    case Opcode::short_binbytes: in.take(in.read<uint8_t>()); break;
    case Opcode::long4:
    case Opcode::binunicode:
    case Opcode::binstring:
    case Opcode::binbytes: in.take(in.read<uint32_t>()); break;
    case Opcode::binunicode8:
    case Opcode::binbytes8:
    case Opcode::bytearray8: in.take(in.read<uint64_t>()); break;
    case Opcode::global:
    case Opcode::inst: in.line(); [[fallthrough]];
    case Opcode::text_int:
    case Opcode::text_long: in.line(); break;
    default: break;
  }
  return {opcode};
}

RecalledKeys find_recalled_keys(std::string_view bytes) {
  RecalledKeys keys;
  ByteReader in(bytes, "the pickle");
  try {
    for (Token token = next_token(in); token.opcode != Opcode::stop; token = next_token(in)) {
      if (token.recalls()) keys.try_emplace(token.key, kNotYetDefined);
    }
  } catch (const EndOfBytes&) {
    return keys;  // The reader will get no further, and can say better what is wrong.
  }
  return keys;
}

// Returns the node that `key` names, if that is a number, a text or a class.
std::optional<Id> find_atom(const RecalledKeys& keys, uint32_t key, const Graph& graph) {
  const auto found = keys.find(key);
  if (found == keys.end() || found->second == kNotYetDefined) return std::nullopt;
  const Kind kind = graph[found->second].kind();
  return kind < Kind::tuple && kind != Kind::folded ? std::optional(found->second) : std::nullopt;
}

// Stores only the objects that are recalled later, and folds objects as it meets their classes.
class FoldingMemo final : public Memo {
 public:
  FoldingMemo(Graph& graph, RecalledKeys& keys, std::span<const std::string_view> classes)
      : graph_(graph), keys_(keys), classes_(classes) {}

  // A key may not be defined twice, since a folded object looks its keys up only when unfolded.
  bool remember(uint32_t key, Id id, size_t /*position*/) override {
    ++count_;
    const auto found = keys_.find(key);
    return found == keys_.end() || std::exchange(found->second, id) == kNotYetDefined;
  }

  [[nodiscard]] uint32_t next_key() const override { return count_; }

  std::optional<Id> recall(uint32_t key, ByteReader& in, size_t start) override {
    const auto found = keys_.find(key);
    if (found == keys_.end() || found->second == kNotYetDefined) return std::nullopt;
    const Node& node = graph_[found->second];
    const bool is_folded = node.kind() == Kind::global &&
                           std::ranges::find(classes_, node.name()) != classes_.end() &&
                           skip_foldable_object(in);
    return is_folded ? graph_.add_string(Kind::folded, in.since(start)) : found->second;
  }

 private:
  // Python writes an instance as its class, an empty tuple, NEWOBJ, its state and BUILD. `in` is
  // just past the class, and moves past the BUILD if the instance can be folded.
  bool skip_foldable_object(ByteReader& in) {
    constexpr size_t kMostOpcodes = 256;
    ByteReader ahead = in;
    if (ahead.read<Opcode>() != Opcode::empty_tuple || ahead.read<Opcode>() != Opcode::newobj) {
      return false;
    }
    uint32_t count = count_;
    for (size_t i = 0; i < kMostOpcodes; ++i) {
      const Token token = next_token(ahead);
      if (token.opcode == Opcode::build) {
        in = ahead;
        count_ = count;
        return true;
      }
      if (token.opcode == Opcode::newobj || token.opcode == Opcode::stop) return false;
      if (token.recalls() && !find_atom(keys_, token.key, graph_)) return false;
      if (!token.remembers()) continue;
      if (keys_.contains(token.opcode == Opcode::memoize ? count : token.key)) return false;
      ++count;
    }
    return false;
  }

  Graph& graph_;
  RecalledKeys& keys_;
  std::span<const std::string_view> classes_;
  uint32_t count_ = 0;
};

// Recalls from the whole pickle. Stores nothing, since nothing within a folded object is recalled.
class UnfoldingMemo final : public Memo {
 public:
  UnfoldingMemo(const Graph& whole, const RecalledKeys& keys, Unfolded& object)
      : whole_(whole), keys_(keys), object_(object) {}

  bool remember(uint32_t /*key*/, Id /*id*/, size_t /*position*/) override { return true; }
  [[nodiscard]] uint32_t next_key() const override { return 0; }

  std::optional<Id> recall(uint32_t key, ByteReader& /*in*/, size_t /*start*/) override {
    const std::optional<Id> atom = find_atom(keys_, key, whole_);
    if (!atom) return std::nullopt;
    return object_.borrowed.emplace_back(object_.graph.add_borrowed(whole_[*atom]), *atom).first;
  }

 private:
  const Graph& whole_;
  const RecalledKeys& keys_;
  Unfolded& object_;
};

}  // namespace

FoldedPickle::FoldedPickle(std::string bytes, const Limit& limit,
                           std::span<const std::string_view> classes)
    : graph(std::move(bytes), limit), recalled_(find_recalled_keys(graph.source())) {
  FoldingMemo memo(graph, recalled_, classes);
  read_into(graph, memo);
}

Unfolded FoldedPickle::unfold(Id folded) const {
  Unfolded object{Graph(std::string(graph[folded].text()) + static_cast<char>(Opcode::stop))};
  UnfoldingMemo memo(graph, recalled_, object);
  read_into(object.graph, memo);
  return object;
}

void FoldedPickle::for_each_borrowed(Id folded, const std::function<void(Id)>& visit) const {
  for (ByteReader in(graph[folded].text(), "the pickle"); in.remaining() > 0;) {
    if (const Token token = next_token(in); token.recalls()) visit(recalled_.at(token.key));
  }
}

}  // namespace ckavg::pickle
