// Detects that training was resumed from an earlier checkpoint, or restarted from the beginning.
#pragma once

#include <vector>

#include "base/diagnostics.h"
#include "ckavg/ring.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

/// The checkpoints and averages that became obsolete when training went back to an earlier
/// position.
struct Resumption {
  std::vector<Tracked> checkpoints;
  std::vector<Tracked> averages;

  /// Training restarted from the beginning. The obsolete files may then be a finished run, so they
  /// are never deleted.
  bool is_restart = false;

  /// A lower bound for the new checkpoint's `Tracked::number`. The preceding checkpoints may have
  /// left the state, so `next_number` alone could be too low.
  int64_t number = 0;

  /// Marks the obsolete entries as abandoned or, after a restart, as spared.
  /// The caller said where the training resumed, so the ring did not infer it from the weights.
  bool is_declared = false;

  void apply_to(RingState& state) const;

  [[nodiscard]] Diagnostics warning(const Location& arrival) const;
};

/// Returns a Resumption if the new checkpoint `arrival` has new weights at a position that the ring
/// has already reached. `companions` are the earlier checkpoints that the same call named.
std::optional<Resumption> find_resumption(const RingState& state, CheckpointOnDisk& arrival,
                                          Position position, const RunOptions& options,
                                          const std::vector<Location>& companions = {});

/// Returns the newest live checkpoint before `position`, or null.
const Tracked* newest_before(const RingState& state, Position position);

/// Returns the `Tracked::number` for a new checkpoint at `position`.
int64_t next_number(const RingState& state, Position position);

/// Warns if an average has fewer inputs than the window, though training has saved enough.
void check_window(const Tracked& newest, size_t inputs, int64_t window, Diagnostics& found);

/// Returns what a training that resumed from `point` leaves behind, other than the `named`
/// checkpoints, which are its own.
Resumption declared_resumption(const RingState& state, const ResumePoint& point,
                               const std::vector<Location>& named);

}  // namespace ckavg
