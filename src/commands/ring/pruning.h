// What the ring deletes, and the checks before it does.
#pragma once

#include <set>
#include <vector>

#include "base/diagnostics.h"
#include "ckavg/ring.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

struct Retention {
  int64_t averages;           ///< How many to keep. Below 0 keeps all.
  int64_t checkpoints;        ///< The same.
  Position newest;            ///< What is live at this position stays,
  std::set<Location> inputs;  ///< and so do these.
};

/// Marks as expired all that is beyond the retention. It deletes nothing.
void expire(RingState& state, const Retention& retention);

struct Pruning {
  std::vector<Location> gone;
  std::vector<Location> changed;  ///< These stay, and are no longer the ring's.
  Diagnostics diagnostics;

  void apply_to(RingState& state) const;
};

/// Deletes what has expired, if it is unchanged and no link in the run leads to it. A rehearsal
/// only finds out what it would say.
Pruning prune(const RingState& state, const RunOptions& options, bool is_rehearsal = false);

}  // namespace ckavg
