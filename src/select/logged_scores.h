// Finds the logs of a run, and gives each checkpoint its score from them.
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
  std::string source;
};

/// The scores of one metric.
using FoundScores = std::map<const Member*, FoundScore>;

struct ScoresInLogs {
  std::map<std::string, FoundScores> by_metric;
  std::set<std::string> metrics;  ///< All that the logs have, for a message that lists them.
  Diagnostics diagnostics;

  std::map<std::string, Diagnostics> doubts;  ///< By metric: warnings that apply if it is used.

  /// By metric: why its rows cannot be joined to the checkpoints, and what to do about that.
  std::map<std::string, std::string> objections;
};

/// Whether two values may be one score, written once in float32 or with four decimals.
bool agree_as_scores(double a, double b);

/// Reads `named` or, if that is empty, the logs in and around the checkpoints' folders. Keeps the
/// metrics that `metric` could mean or, if that is empty, all that look like scores.
ScoresInLogs read_logged_scores(const Run& run, std::span<Member* const> members,
                                const std::string& metric, const std::filesystem::path& named);

}  // namespace ckavg
