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

struct LogCell {
  double value = 0;
  std::string ambiguous_text;  ///< As in logs::LoggedValue.
  const logs::LogFile* file = nullptr;
  std::pair<double, uint64_t> moment;  ///< The row's time, and its place among all rows.
};

/// One metric's values by step, or by epoch.
struct LogAxis {
  std::map<int64_t, LogCell>
      cells;                     ///< The latest value at each number that is near a checkpoint's.
  std::optional<int64_t> first;  ///< The lowest and the highest numbers of all the rows.
  std::optional<int64_t> last;
  double first_value = 0;

  /// The first number has two different values, as when two trainings have written to one log.
  bool starts_twice = false;

  /// The row at 0 has a training score, so 0 is no evaluation from before training began.
  bool is_trained_at_zero = false;
};

/// The values of one metric in one stream of log files.
struct LogSeries {
  std::string metric;
  logs::Kind kind = logs::Kind::text;
  const logs::LogFile* file = nullptr;  ///< The first that has the metric.
  LogAxis by_step;
  LogAxis by_epoch;
  std::map<const Member*, LogCell> by_name;
  bool repeats_a_name = false;  ///< Two rows give one checkpoint different values.
};

struct GatheredLogs {
  std::vector<LogSeries> series;
  std::set<std::string> metrics;  ///< The names of the first few hundred, wanted or not.
  Diagnostics diagnostics;
};

/// Streams `files`, and keeps the metrics that are `wanted`. The result refers to `files` and to
/// `members`. A file that cannot be parsed is an error if `is_named_by_user`, and otherwise counts
/// as a log only as far as it could be read.
GatheredLogs gather_logs(std::span<const logs::LogFile> files, std::span<Member* const> members,
                         const std::function<bool(const std::string&)>& wanted,
                         bool is_named_by_user);

}  // namespace ckavg
