// Tells a resumed or restarted training from one that simply goes on.
#pragma once

#include <vector>

#include "base/diagnostics.h"
#include "commands/ring/checkpoint_on_disk.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

/// What a resumed training leaves behind.
struct Resumption {
  std::vector<Tracked> checkpoints;
  std::vector<Tracked> averages;

  /// It began again, so what it leaves may be a finished run, and is never deleted.
  bool is_restart = false;

  /// The least number for the new checkpoint. Those just before it may be off the record by now.
  int64_t number = 0;

  void apply_to(RingState& state) const;
  [[nodiscard]] Diagnostics warning(const Location& arrival) const;
};

/// Empty unless `arrival` has new weights at a position that the ring has had or has passed.
/// `companions` are the earlier checkpoints that were named with it.
std::optional<Resumption> find_resumption(const RingState& state, CheckpointOnDisk& arrival,
                                          Position position, const RunOptions& options,
                                          const std::vector<Location>& companions = {});

/// The newest live checkpoint from before this position, or null.
const Tracked* newest_before(const RingState& state, Position position);

/// The number that a checkpoint at this position gets.
int64_t next_number(const RingState& state, Position position);

/// Warns if an average has fewer inputs than the window, though training has saved enough.
void check_window(const Tracked& newest, size_t inputs, int64_t window, Diagnostics& found);

}  // namespace ckavg
