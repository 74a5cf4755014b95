#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

/// The ring's state, and the file that holds it.
///
/// Locks may not work, so another caller can store its own state at any moment. Changes are
/// therefore kept as functions until they are stored, and are made again on top of the other
/// caller's.
class StateFile {
 public:
  using Change = std::function<void(RingState&)>;

  /// `options` must outlive it.
  StateFile(Location folder, std::string command, const RunOptions& options);

  [[nodiscard]] const RingState& state() const { return state_; }

  void apply(Change change);

  /// False if there was nothing to store.
  bool store();

  /// False if another caller has stored first. `state` then has its changes and none of ours.
  [[nodiscard]] bool store_unless_overtaken();

  /// Marks the state that `roll_back` returns to.
  void settle();
  void roll_back();

  /// Reads the file again, and makes the changes that have not been stored to what it holds.
  void load_and_redo();

 private:
  void load();
  bool try_to_write(const std::string& text);

  Location folder_;
  Location file_;
  std::string command_;
  const RunOptions& options_;
  RingState state_;
  std::string text_;  // What the file held when it was last read or written.
  std::vector<Change> unstored_;
  size_t settled_changes_ = 0;
  std::optional<std::string> settled_text_;  // Only once what is stored is ahead of it.
};

}  // namespace ckavg
