// A script may store its step under any key. The step is the stored number that rises with the
// numbers in the checkpoints' names, and it then places the files that have no number.
#pragma once

#include <vector>

#include "select/run_order.h"

namespace ckavg {

/// Sets `Member::counter` in the open `chains` and in `others`, if some stored number qualifies.
/// The first chain is the evidence, and is oldest first.
void find_counter(std::vector<Chain>& chains, const std::vector<Member*>& others);

/// Names may count saves or epochs where the checkpoints store steps. If --since, --until or
/// --min-gap is beyond every number in the names, it can only mean the stored steps, and this
/// function makes those the members' steps. It warns if the bound could mean either.
void follow_unit_of_bounds(Run& run, const Selection& selection);

}  // namespace ckavg
