// Finds a run's logs, and reads each checkpoint's scores from them.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>

#include "select/run.h"

namespace ckavg {

struct FoundScore {
  double value = 0;

  /// Where the value was read, for display.
  std::string source;
};

/// The scores of one metric.
using FoundScores = std::map<const Member*, FoundScore>;

struct ScoresInLogs {
  std::map<std::string, FoundScores> by_metric;
  /// The logs' metric names, for a message that lists the choices.
  std::set<std::string> metrics;
  Diagnostics diagnostics;

  /// By metric: warnings to report if that metric is used.
  std::map<std::string, Diagnostics> doubts;

  /// By metric: the error message if the metric's rows cannot be matched to the checkpoints.
  std::map<std::string, std::string> objections;
};

/// Returns whether two values may be the same score, allowing for rounding to float32 or to four
/// decimals.
bool agree_as_scores(double a, double b);

/// Reads the log file or folder `named` or, if `named` is empty, the logs in and around the
/// checkpoints' folders. Keeps the metrics that `metric` could mean or, if `metric` is empty, all
/// metrics whose names look like scores.
ScoresInLogs read_logged_scores(const Run& run, std::span<Member* const> members,
                                const std::string& metric, const std::filesystem::path& named);

}  // namespace ckavg
