#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "ckavg/ring.h"
#include "commands/ring/ring_state.h"
#include "os/descriptor.h"
#include "select/selection.h"

namespace ckavg {

void check_options(const RingOptions& options);

/// The folder of a ring, locked against other callers, with its state.
///
/// A step records what it is about to do, writes the average, records that and what has expired,
/// and only then deletes. So a kill at any point loses nothing and leaves no file unaccounted for.
class SaveFolder {
 public:
  /// `waiting` is called while another process has the folder, and may throw.
  SaveFolder(const RingOptions& options, const std::string& command,
             const std::function<void()>& waiting);

  [[nodiscard]] const RingState& state() const { return state_; }

  /// Enters checkpoints, and abandons those that a resumed run has left behind.
  void append(const std::vector<std::filesystem::path>& checkpoints, Position position);

  /// Keeps a checkpoint out of every later average.
  void abandon(const std::filesystem::path& checkpoint);

  /// Writes the average as `stem` plus its format's suffix, and deletes what has expired.
  AverageResult save_average(const Choice& choice, Position position, const std::string& stem,
                             Tracked::Status status = Tracked::Status::current);

  void mark_announced(const std::filesystem::path& average);

  /// Writes the state as it now is.
  void store();

  /// Returns to the state as it was after the last step that succeeded.
  void roll_back();

 private:
  void load(const std::string& command);
  void expire(Position position, const Choice& choice);
  [[nodiscard]] Diagnostics foresee_deletion(Position position, const Choice& choice);
  Diagnostics delete_expired();

  const RingOptions& options_;
  std::filesystem::path folder_;
  Descriptor lock_;
  RingState state_;
  RingState settled_;
  bool stored_since_settled_ = false;
};

}  // namespace ckavg
