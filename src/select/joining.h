// Tells which row of a log is which checkpoint's.
//
// A row is joined to a checkpoint only at the very same number, and never because it is the
// nearest. But a log may count epochs from 0 where the names count from 1, or log a step just
// before it is counted. With a checkpoint at every epoch, the wrong offset still finds a row for
// nearly every checkpoint, so the number of rows that are found proves little. docs/scores.md has
// the rules.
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

  /// Why the rows may belong to other checkpoints than they are joined to. Usually empty.
  std::string doubt;

  /// The rows fit in several ways, which `doubt` describes. There are no scores.
  bool is_ambiguous = false;
};

/// `is_named_by_user` is true for --metrics-from, whose numbers have no offset unless the framework
/// knows the file as its own log.
JoinedScores join_series(const LogSeries& series, std::span<Member* const> members,
                         bool is_named_by_user);

}  // namespace ckavg
