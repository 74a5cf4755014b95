// Tells the checkpoints in a folder from its other files, with a look at only a few of each kind.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "select/run.h"

namespace ckavg {

/// A run whose members are all that may be checkpoints, named but in no order. Most are not open
/// yet. `pattern`, if not empty, picks the names that count, and its group is the step.
Run find_candidates(const std::vector<std::filesystem::path>& inputs, const std::string& pattern,
                    CheckpointCache& cache);

/// Listed checkpoints with their names read, and nothing else.
std::vector<Member> name_listed(const std::vector<std::filesystem::path>& paths);

}  // namespace ckavg
