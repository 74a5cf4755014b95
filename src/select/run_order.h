#pragma once

#include <vector>

#include "select/run.h"

namespace ckavg {

/// The members that one scheme names in one folder, oldest first.
using Chain = std::vector<Member>;

/// The first of two neighbours whose stored progress goes back as their names go on, or the end.
Chain::const_iterator find_contradiction(const Chain& chain);

/// Makes the run's members of open `chains` and `unnumbered` files: oldest first, each with its
/// step, and with every copy counted once. What cannot be placed goes to the run's `unplaced`.
void put_in_order(std::vector<Chain> chains, std::vector<Member> unnumbered, Run& run,
                  CheckpointCache& cache);

}  // namespace ckavg
