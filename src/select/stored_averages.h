// Choosing for the weightings that work on averages which a trainer has kept itself.
#pragma once

#include "select/selection.h"

namespace ckavg {

/// The two ends of the last `selection.last` epochs, or of those from `selection.since`. The later
/// comes first.
Choice choose_interval(const std::vector<std::filesystem::path>& inputs,
                       const Selection& selection);

/// The snapshots of every average that a folder holds, newest first. The selection counts their
/// steps. Empty if it holds none that say which average they are of.
Choice choose_snapshots(const std::filesystem::path& folder, const Selection& selection);

}  // namespace ckavg
