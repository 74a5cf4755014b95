#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "ckavg/ring.h"
#include "commands/average/job.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "commands/ring/pruning.h"
#include "commands/ring/state_file.h"

namespace ckavg {

/// Checks a ring's own options, and resolves the options of its averages.
Recipe resolve(const RingOptions& options);

/// Waits for the other callers that use the save folder. `waiting` is called meanwhile, and may
/// throw.
Lock lock_save_folder(const Location& folder, const RunOptions& options,
                      const std::function<void()>& waiting);

/// Deletes what has expired, and stores the state without it. Returns warnings.
Diagnostics prune_and_store(StateFile& file, const RunOptions& options);

/// One average that the ring is to save.
struct Step {
  Choice choice;
  std::vector<const CheckpointOnDisk*> inputs;  ///< The inputs' files as they were when chosen.
  Position position;
  std::string stem;  ///< The average's name, without the format's suffix.

  /// Optional. Called after every check has passed and before anything is written. May throw.
  std::function<void()> before_writing;
};

/// A ring's save folder and its state. Holds the folder's lock, so other callers wait, on
/// filesystems where locks work.
///
/// A step writes the average, records it as pending, publishes it, records the publication and the
/// expired entries, and only then deletes. So a kill at any point loses nothing and leaves no
/// untracked file.
class SaveFolder {
 public:
  /// `waiting` is called while another process holds the lock, and may throw.
  SaveFolder(const RingOptions& options, Recipe recipe, const std::string& command,
             const std::function<void()>& waiting);

  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] StateFile& file() { return file_; }
  [[nodiscard]] const RingState& state() const { return file_.state(); }

  /// Writes and publishes one average. If this throws, call `file().roll_back()` to undo the step's
  /// changes to the state.
  AverageResult save_average(const Step& step);

  /// Removes the entries of checkpoints that no longer exist. If the optional `is_present` returns
  /// true for an entry, the entry is kept without checking the storage.
  void forget_deleted_checkpoints(const std::function<bool(const Tracked&)>& is_present = {});

  /// Records that `on_average` of `watch` has returned for this average.
  void mark_announced(const Location& average);

  /// Stores any deferred changes to the state, and deletes the expired files.
  Diagnostics finish();

 private:
  using Clock = std::chrono::steady_clock;

  void spare(const std::vector<Location>& averages);
  [[nodiscard]] Retention retention_at(const Step& step) const;
  [[nodiscard]] Diagnostics predict_pruning_warnings(const Tracked& average,
                                                     const Retention& retention) const;
  [[nodiscard]] bool is_expendable(const Location& average) const;
  [[nodiscard]] bool may_defer_storing() const;
  void store();

  const RingOptions& options_;
  Recipe recipe_;
  Lock lock_;
  StateFile file_;
  Clock::time_point store_again_at_;
};

}  // namespace ckavg
