// Checks a selection against the whole run. Every checkpoint must be chosen, or be passed over for
// a reason that the evidence shows. Any other checkpoint that could have changed the choice gets a
// warning.
#pragma once

#include <optional>
#include <vector>

#include "select/metric.h"
#include "select/run.h"

namespace ckavg {

/// Returns the warnings and notes about `chosen`, which is ordered newest first or best first.
/// `ranking` is set if the best were chosen, and empty if the newest were.
Diagnostics account_for_run(const Run& run, const std::vector<const Member*>& chosen,
                            const Selection& selection, const std::optional<Ranking>& ranking,
                            CheckpointCache& cache);

/// Warns if the trainer had not finished saving the checkpoint.
void check_complete(const std::filesystem::path& checkpoint, const Profile& profile,
                    Diagnostics& found);

}  // namespace ckavg
