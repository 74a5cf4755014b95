// Separates the checkpoints in a folder from the other files, opening only a few of each group of
// similarly named entries.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "select/run.h"

namespace ckavg {

/// Returns a run whose members are all the entries that may be checkpoints. Their names are parsed,
/// but they are unsorted and most are not opened yet. If `pattern` is not empty, only matching
/// names count, and its capture group is the step.
Run find_candidates(const std::vector<std::filesystem::path>& inputs, const std::string& pattern,
                    CheckpointCache& cache);

/// Returns a member for each path that the user listed, with the name parsed. Opens no file.
std::vector<Member> name_listed(const std::vector<std::filesystem::path>& paths);

}  // namespace ckavg
