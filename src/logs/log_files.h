// Finds the files below a folder that may be logs.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace ckavg::logs {

struct LogFile {
  std::filesystem::path path;

  /// Equal for the files that one training writes across restarts, such as the event files of one
  /// folder, or "version_0/metrics.csv" and "version_1/metrics.csv".
  std::string stream;

  /// The prefix for the names of this file's metrics, such as "validation/". Loggers write the same
  /// tag into several folders, where it means a different score in each.
  std::string prefix;
};

/// Returns the possible logs below `place`, oldest first as far as their names show. `place` may
/// also be a single file. The search leaves out the paths in `skipped`, and is bounded in depth and
/// in the number of folders.
std::vector<LogFile> find_logs(const std::filesystem::path& place,
                               const std::set<std::filesystem::path>& skipped);

}  // namespace ckavg::logs
