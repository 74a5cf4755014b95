// Chooses the inputs for the weightings that combine running averages which the trainer stored.
#pragma once

#include "select/selection.h"

namespace ckavg {

/// Returns the two checkpoints at the ends of an interval, the later first. The interval covers the
/// last `selection.last` epochs, or else starts at `selection.since`.
Choice choose_interval(const std::vector<std::filesystem::path>& inputs,
                       const Selection& selection);

/// Returns the snapshots in `folder` of all the running averages that the trainer kept, newest
/// first. `selection.last` counts distinct steps, not files. Files that do not say which average
/// they belong to (`Facts::snapshot_of`) are left out, so the result may be empty.
Choice choose_snapshots(const std::filesystem::path& folder, const Selection& selection);

}  // namespace ckavg
