// Merges a run's checkpoints into one order, even if they are named by several schemes.
#pragma once

#include <vector>

#include "select/run.h"

namespace ckavg {

/// The members in one folder that share a naming scheme, oldest first.
using Chain = std::vector<Member>;

/// Returns the first of two adjacent members whose stored progress decreases while their names
/// increase, or `chain.end()` if there are none.
Chain::const_iterator find_contradiction(const Chain& chain);

/// Fills `run.members` from `chains` and `unnumbered`, which must be open. The result is oldest
/// first, has `Member::step` set, and counts identical copies once. Members whose position is
/// unknown go to `run.unplaced`.
void put_in_order(std::vector<Chain> chains, std::vector<Member> unnumbered, Run& run,
                  CheckpointCache& cache);

}  // namespace ckavg
