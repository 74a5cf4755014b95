// Every checkpoint of a run is chosen, or is passed over for a reason that the evidence shows. This
// warns of any other that could have changed the choice.
#pragma once

#include <optional>
#include <vector>

#include "select/metric.h"
#include "select/run.h"

namespace ckavg {

/// `ranking` is set for a choice of the best, and empty for one of the newest.
Diagnostics account_for_run(const Run& run, const std::vector<const Member*>& chosen,
                            const Selection& selection, const std::optional<Ranking>& ranking,
                            CheckpointCache& cache);

/// Warns if the trainer had not finished saving the checkpoint.
void check_complete(const std::filesystem::path& checkpoint, const Profile& profile,
                    Diagnostics& found);

}  // namespace ckavg
