// Decides which old checkpoints and averages the ring deletes, and deletes them after safety
// checks.
#pragma once

#include <set>
#include <vector>

#include "base/diagnostics.h"
#include "ckavg/ring.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

/// What the ring must keep.
struct Retention {
  int64_t averages;           ///< How many averages to keep. A negative number keeps all.
  int64_t checkpoints;        ///< How many checkpoints to keep. A negative number keeps all.
  Position newest;            ///< Live entries at this position are always kept.
  std::set<Location> inputs;  ///< The current average's inputs, which are always kept.
};

/// Marks every entry that `retention` does not keep as expired. Deletes no file.
void expire(RingState& state, const Retention& retention);

/// The outcome of `prune`.
struct Pruning {
  std::vector<Location> gone;  ///< Deleted, or already missing.

  /// Changed since they were recorded, so the ring never deletes them.
  std::vector<Location> changed;

  Diagnostics diagnostics;

  /// Removes the entries in `gone` and `changed` from `state`, but marks changed averages as
  /// spared.
  void apply_to(RingState& state) const;
};

/// Deletes the files of each expired entry, if they are unchanged and no link in the run points to
/// them. A dry run deletes nothing, and only reports what would happen.
Pruning prune(const RingState& state, const RunOptions& options, bool is_dry_run = false);

}  // namespace ckavg
