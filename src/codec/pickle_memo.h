// A pickle's memo is a table of numbered objects. One opcode stores an object there, and another
// recalls it, which is how a pickle refers to one object twice.
#pragma once

#include <optional>

#include "codec/bytes.h"
#include "codec/pickle.h"

namespace ckavg::pickle {

class Memo {
 public:
  Memo() = default;
  Memo(const Memo&) = delete;
  Memo& operator=(const Memo&) = delete;
  virtual ~Memo() = default;

  /// Stores an object. `position` is the number of bytes that have been read. Returns false if no
  /// pickler would have chosen `key`.
  [[nodiscard]] virtual bool remember(uint32_t key, Id id, size_t position) = 0;

  /// The key that MEMOIZE uses, which is the number of objects that have been stored.
  [[nodiscard]] virtual uint32_t next_key() const = 0;

  /// Returns the node to push for an opcode that recalls `key`, or nullopt if the key is unknown.
  /// The opcode starts at `start`, and `in` is just past it. The memo may consume further opcodes.
  virtual std::optional<Id> recall(uint32_t key, ByteReader& in, size_t start) = 0;
};

/// Reads the pickle at the start of the graph's source into the graph, and returns the pickle's
/// size in bytes.
size_t read_into(Graph& graph, Memo& memo);

}  // namespace ckavg::pickle
