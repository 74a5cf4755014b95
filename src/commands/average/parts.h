// Lets several machines write one output folder (--part). Each machine writes a share of the files,
// called a part, and `commit` then publishes the folder.
#pragma once

#include <filesystem>
#include <vector>

#include "commands/average/job.h"

namespace ckavg {

/// Balances items of the given sizes over `parts` parts, and returns each item's part. Items are
/// assigned largest first, each to the part with the smallest total so far.
std::vector<size_t> share_out(const std::vector<uint64_t>& sizes, size_t parts);

/// Writes the part that the job's recipe names into a staging folder beside `output`. Skips the
/// work if the part was already written from the same inputs and options.
AverageResult write_part(Job& job, const std::filesystem::path& output);

}  // namespace ckavg
