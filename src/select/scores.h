// Finds the scores of a run's checkpoints, wherever the run wrote them. The first of these sources
// that has the metric is used:
//
//   1. the file or the folder that --metrics-from names
//   2. what the checkpoint stores as a metric, and what its name says
//   3. any other number that the checkpoint stores
//   4. a small file beside the checkpoint or within its folder
//   5. the run's logs
//   6. a number in the name that has no label
#pragma once

#include "select/run.h"

namespace ckavg {

/// Adds the metric that the selection ranks by to the members' facts, if any source has it. Throws
/// if a source has the metric but cannot be used without a guess.
void add_scores(Run& run, const Selection& selection);

/// Adds every score that can be found without a guess, for `inspect`.
void add_all_scores(Run& run, const std::filesystem::path& metrics_from);

}  // namespace ckavg
