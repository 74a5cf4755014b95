// Reads and rewrites a pickle of millions of small objects in little memory. As a graph, such an
// object takes dozens of nodes. Folded, the object is one node that refers to its opcodes in the
// pickle, and those are parsed again whenever the object is needed.
//
// An object is folded only if nothing else refers to it or to anything that it defines, and if it
// recalls only texts and classes. Any other object is read as usual, so a caller must accept both.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "codec/pickle.h"

namespace ckavg::pickle {

/// A folded object as a graph of its own, whose root is the object.
struct Unfolded {
  Graph graph;

  /// The nodes that stand for a text or a class of the whole pickle: each one's id here, and there.
  std::vector<std::pair<Id, Id>> borrowed;
};

class FoldedPickle {
 public:
  /// Reads the pickle at the start of `bytes`, and folds instances of `classes`. A class is given
  /// by its name, without its module.
  FoldedPickle(std::string bytes, const Limit& limit, std::span<const std::string_view> classes);

  Graph graph;

  /// The result must not outlive this object.
  [[nodiscard]] Unfolded unfold(Id folded) const;

  /// Calls `visit` with each node of `graph` that a folded object refers to.
  void for_each_borrowed(Id folded, const std::function<void(Id)>& visit) const;

 private:
  std::unordered_map<uint32_t, Id> recalled_;  // The memo, with only the keys that are recalled.
};

/// Changes a folded object just before it is written. The object is the root of `object`.
using EditFolded = std::function<void(Id folded, Graph& object)>;

/// Returns the bytes that `write` would give for the same pickle with nothing folded.
std::string write(const FoldedPickle& pickle, const EditFolded& edit);

}  // namespace ckavg::pickle
