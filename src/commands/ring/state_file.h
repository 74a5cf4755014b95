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
/// therefore kept as functions until they are stored, and are replayed on top of the other caller's
/// state.
class StateFile {
 public:
  using Change = std::function<void(RingState&)>;

  /// Loads the state from `folder`. `options` must outlive this object.
  StateFile(Location folder, std::string command, const RunOptions& options);

  [[nodiscard]] const RingState& state() const { return state_; }

  /// Applies `change` in memory, and keeps it for replay until the state is stored.
  void apply(Change change);

  /// Writes the state. If another caller has written meanwhile, reloads, replays the changes and
  /// retries. Returns false if there was nothing to store.
  bool store();

  /// Writes the state, or returns false if another caller has written first. `state()` then has the
  /// other caller's changes and none of ours.
  [[nodiscard]] bool store_unless_conflict();

  /// Marks the current state as the one that `roll_back` restores.
  void settle();

  /// Undoes the changes since the last `settle`, in memory and, if possible, in the file.
  void roll_back();

  /// Reloads the file, and replays the changes that have not been stored.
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
  size_t settled_changes_ = 0;  // How many of `unstored_` came before the last `settle`.

  // The text that `roll_back` restores. Set only if the file was written after the last `settle`.
  std::optional<std::string> settled_text_;
};

}  // namespace ckavg
