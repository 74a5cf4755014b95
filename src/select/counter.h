// Finds the step of checkpoints from an unknown framework, whose script may store it under any key.
// The step is the stored number that rises with the numbers in the checkpoints' names. That number,
// the counter, then orders the files whose names have no number.
#pragma once

#include <vector>

#include "select/run_order.h"

namespace ckavg {

/// Sets `Member::counter` in `chains` and in `others`, if some stored number qualifies. The members
/// must be open. The key is chosen from the first chain alone, which must be sorted oldest first.
void find_counter(std::vector<Chain>& chains, const std::vector<Member*>& others);

/// Decides whether --since, --until and --min-gap count stored steps or the numbers in the names,
/// which may count saves or epochs. A bound above every number in the names can only mean stored
/// steps, so each `Member::step` becomes the stored step. If a bound could mean either and the
/// checkpoints have a `Facts::step`, uses the stored steps and warns.
void resolve_unit_of_bounds(Run& run, const Selection& selection);

}  // namespace ckavg
