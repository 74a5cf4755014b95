// Periodic averages during training. docs/training-loops.md describes what is kept and deleted.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

struct RingOptions {
  std::filesystem::path save_dir;
  int64_t window = 1;                 ///< How many of the newest checkpoints to average.
  int64_t max_checkpoints_kept = -1;  ///< How many averages to keep. Below 0 keeps all.
  bool prune_inputs = false;          ///< Delete checkpoints beyond both the window and that count.
  AverageOptions average;

  /// In place of a window: "mean", or a decay such as "0.9", for one average of the whole run.
  std::string running;
};

/// Appends `checkpoints`, oldest first, to the ring in `save_dir`, and averages its newest into
/// averaged_checkpoint{epoch}_{offset}. An empty `offset` is the epoch's end, and is spelled None.
AverageResult ring(const std::vector<std::filesystem::path>& checkpoints, int64_t epoch,
                   std::optional<int64_t> offset, const RingOptions& options);

struct WatchOptions {
  RingOptions ring;
  double poll_seconds = 2;
  std::optional<double> idle_exit_seconds;  ///< Return once the run has not changed for this long.

  /// Called for each new average, and for one whose call an earlier watch did not finish. In that
  /// case the result has only its `output`.
  std::function<void(const AverageResult&)> on_average;
  std::function<void(const std::string&)> on_warning;

  /// Called for all that `on_warning` is, with its code, and for the warnings that were allowed.
  std::function<void(const Diagnostic&)> on_diagnostic;
};

/// Follows a run that a trainer is writing, and averages at each new checkpoint.
void watch(const std::filesystem::path& run, const WatchOptions& options);

}  // namespace ckavg
