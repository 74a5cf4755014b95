// Saves averages periodically during training. The "ring" is the list of recent checkpoints and
// averages that ckavg tracks, in a state file in the save folder. docs/training-loops.md describes
// what is kept and deleted.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

/// Where a training took up its work. The ring then need not infer this from the checkpoints.
struct ResumePoint {
  bool is_restart = false;        ///< The training began from nothing. The other fields are unused.
  int64_t epoch = 0;              ///< Of the checkpoint that the training was resumed from.
  std::optional<int64_t> offset;  ///< Of that checkpoint. Empty for the epoch's end.
};

struct RingOptions {
  std::filesystem::path save_dir;  ///< The folder for the averages and the ring's state file.
  int64_t window = 1;              ///< How many of the newest checkpoints to average.

  /// How many averages to keep. A negative number keeps all. 0 is an error.
  int64_t max_checkpoints_kept = -1;

  /// Also delete old checkpoints, keeping the newest `window` or `max_checkpoints_kept`, whichever
  /// is more. Deletes nothing if `max_checkpoints_kept` is negative.
  bool prune_inputs = false;

  AverageOptions average;  ///< The options of each average.

  /// If set, one running average of the whole training is kept instead of averages of a window.
  /// Either "mean", or the decay of an exponential moving average, such as "0.9".
  std::string running;

  /// The end of the averages' names, such as ".ckpt". Empty for the format's usual suffix.
  std::string suffix;

  /// For the first call of `ring` after a training starts. Whatever the ring has from after this
  /// point enters no further average. If the call names several checkpoints, no others do either.
  std::optional<ResumePoint> resumed_from;
};

/// Appends `checkpoints`, oldest first, to the ring in `options.save_dir`, and averages the ring's
/// newest checkpoints into averaged_checkpoint{epoch}_{offset} in that folder. `offset` is the
/// batch within the epoch. An empty `offset` means the epoch's end, and is spelled None in the
/// name.
AverageResult ring(const std::vector<std::filesystem::path>& checkpoints, int64_t epoch,
                   std::optional<int64_t> offset, const RingOptions& options);

struct WatchOptions {
  RingOptions ring;         ///< `prune_inputs` must be false: `watch` never deletes a checkpoint.
  double poll_seconds = 2;  ///< The time between two scans of the run.

  /// Return once the run has not changed for this long. Empty to go on until
  /// `RunOptions::should_stop` returns true.
  std::optional<double> idle_exit_seconds;

  /// Called with each new average. If an earlier `watch` was killed before this callback had
  /// returned, the call is repeated with a result in which only `output` is set.
  std::function<void(const AverageResult&)> on_average;

  /// Called once with the message of each warning that is not in an average's result.
  std::function<void(const std::string&)> on_warning;

  /// Like `on_warning`, but with the code. Also called for notes, including the warnings that
  /// `RunOptions::allow` demoted.
  std::function<void(const Diagnostic&)> on_diagnostic;

  /// The most bytes of a remote run's weights to keep in $TMPDIR, so that each checkpoint is
  /// downloaded only once. The default is half of the free space there, and 0 keeps nothing.
  std::optional<uint64_t> cache;
};

/// Polls `run`, the folder in which a trainer is saving checkpoints, and saves an average for each
/// new checkpoint. Blocks until the run has been idle for `idle_exit_seconds`, or an Error is
/// thrown.
void watch(const std::filesystem::path& run, const WatchOptions& options);

}  // namespace ckavg
