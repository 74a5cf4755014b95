// Matches the rows of a log to checkpoints.
//
// A row matches a checkpoint only if their numbers are equal, never because the row is the nearest.
// But the numbers may be offset by one: a log may count epochs from 0 where the names count from 1,
// or log a step just before incrementing it. With a checkpoint at every epoch, the wrong offset
// still finds a row for nearly every checkpoint, so the number of matches proves little.
// docs/scores.md has the rules.
#pragma once

#include <map>
#include <span>
#include <string>

#include "select/log_series.h"

namespace ckavg {

struct JoinedScores {
  struct Score {
    LogCell cell;
    std::string place;  ///< Such as "step 7". Empty for a row that names its checkpoint.
  };

  std::map<const Member*, Score> scores;

  /// Why the rows may have been matched to the wrong checkpoints. Usually empty.
  std::string doubt;

  /// True if the rows match in several ways. `doubt` then describes the ways, and `scores` is
  /// empty.
  bool is_ambiguous = false;
};

/// Matches one metric's logged values to `members`, which are oldest first. `is_named_by_user` is
/// true for a log given with --metrics-from. Such a log's numbers are matched with no offset,
/// unless the framework's profile recognises the file as the framework's own log.
JoinedScores join_series(const LogSeries& series, std::span<Member* const> members,
                         bool is_named_by_user);

}  // namespace ckavg
