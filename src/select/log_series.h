// Gathers from a run's logs the few values that could be the scores of its checkpoints.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "logs/log_files.h"
#include "logs/readers.h"
#include "select/member.h"

namespace ckavg {

/// One logged value of a metric.
struct LogCell {
  double value = 0;
  std::string ambiguous_text;  ///< As in logs::LoggedValue.
  const logs::LogFile* file = nullptr;
  std::pair<double, uint64_t> moment;  ///< The row's time, then its index among all rows.
};

/// One metric's values by step, or by epoch.
struct LogAxis {
  /// The latest value at each step or epoch that is within 1 of a checkpoint's number.
  std::map<int64_t, LogCell> cells;
  std::optional<int64_t> first;  ///< The lowest and the highest numbers of all the rows.
  std::optional<int64_t> last;
  double first_value = 0;

  /// The first number has two different values, as when two trainings have written to one log.
  bool starts_twice = false;

  /// True if some training metric is logged at 0. Row 0 is then not an evaluation from before
  /// training began.
  bool is_trained_at_zero = false;
};

/// The values of one metric in one stream of log files (see `logs::LogFile::stream`).
struct LogSeries {
  std::string metric;
  logs::Kind kind = logs::Kind::text;
  const logs::LogFile* file = nullptr;  ///< The first file that has the metric.
  LogAxis by_step;
  LogAxis by_epoch;
  std::map<const Member*, LogCell> by_name;
  bool repeats_a_name = false;  ///< Two rows give one checkpoint different values.
};

struct GatheredLogs {
  std::vector<LogSeries> series;
  std::set<std::string> metrics;  ///< The first few hundred metric names, wanted or not.
  Diagnostics diagnostics;
};

/// Reads `files`, and keeps the metrics for which `wanted` returns true. The result points into
/// `files` and `members`. If a file cannot be parsed, throws if `is_named_by_user`, and otherwise
/// keeps the rows that were read before the error.
GatheredLogs gather_logs(std::span<const logs::LogFile> files, std::span<Member* const> members,
                         const std::function<bool(const std::string&)>& wanted,
                         bool is_named_by_user);

}  // namespace ckavg
