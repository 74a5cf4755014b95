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

/// One average that the ring is to save.
struct Step {
  Choice choice;
  std::vector<const CheckpointOnDisk*> inputs;  ///< As they were when they were chosen.
  Position position;
  std::string stem;  ///< Its name, but for the format's suffix.

  /// Called once nothing speaks against the step, before the work. It may throw.
  std::function<void()> before_writing;
};

/// The folder of a ring, with its state. Other callers wait, where locks work.
///
/// A step writes the average, records it as pending, publishes it, records that and what has
/// expired, and only then deletes. So a kill at any point loses nothing and leaves no file
/// unaccounted for.
class SaveFolder {
 public:
  /// `waiting` is called while another process has the folder, and may throw.
  SaveFolder(const RingOptions& options, Recipe recipe, const std::string& command,
             const std::function<void()>& waiting);

  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] StateFile& file() { return file_; }
  [[nodiscard]] const RingState& state() const { return file_.state(); }

  /// If it fails, `file().roll_back()` undoes the changes that were made for it.
  AverageResult save_average(const Step& step);

  /// Takes checkpoints that no longer exist off the record. `is_present` may spare it a look.
  void forget_what_is_gone(const std::function<bool(const Tracked&)>& is_present = {});

  void mark_announced(const Location& average);

  /// Stores what was put off, and deletes what has expired.
  Diagnostics finish();

 private:
  using Clock = std::chrono::steady_clock;

  void spare(const std::vector<Location>& averages);
  [[nodiscard]] Retention retention_at(const Step& step) const;
  [[nodiscard]] Diagnostics foresee_pruning(const Tracked& average,
                                            const Retention& retention) const;
  [[nodiscard]] bool is_expendable(const Location& average) const;
  [[nodiscard]] bool may_put_off_storing() const;
  void store();

  const RingOptions& options_;
  Recipe recipe_;
  Lock lock_;
  StateFile file_;
  Clock::time_point store_again_at_;
};

}  // namespace ckavg
