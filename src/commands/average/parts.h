// A folder output that several machines write, a share of its files each.
#pragma once

#include <filesystem>
#include <vector>

#include "commands/average/job.h"

namespace ckavg {

/// For each size, the part that takes it: largest first, each to the part that has least so far.
std::vector<size_t> share_out(const std::vector<uint64_t>& sizes, size_t parts);

/// Writes the part that the job's recipe names beside `output`, unless that part is there already
/// from the same plan.
AverageResult write_part(Job& job, const std::filesystem::path& output);

}  // namespace ckavg
