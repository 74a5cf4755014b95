// Finds the files below a folder that may be logs.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace ckavg::logs {

struct LogFile {
  std::filesystem::path path;

  /// Equal for the files that the starts of one training write in turn, such as the event files of
  /// one folder, or "version_0/metrics.csv" and "version_1/metrics.csv".
  std::string stream;

  /// What goes in front of the names of its values, such as "validation/". Writers put one tag in
  /// several folders, and mean another score in each.
  std::string prefix;
};

/// Oldest first, as far as the names tell. `place` may also be one file. The search leaves out the
/// folders in `skipped`, and is bounded in depth and in the number of folders.
std::vector<LogFile> find_logs(const std::filesystem::path& place,
                               const std::set<std::filesystem::path>& skipped);

}  // namespace ckavg::logs
