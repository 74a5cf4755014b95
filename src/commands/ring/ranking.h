// Scores for a ring's averages, which the caller measures after each average is saved.
#pragma once

#include <optional>

#include "base/diagnostics.h"
#include "ckavg/options.h"
#include "commands/ring/ring_state.h"

namespace ckavg {

struct ScoreRecord {
  Location save_dir;
  Position position;  ///< Of the average that was scored.
  std::optional<double>
      score;  ///< Empty if scoring failed. Such an average is never among the best.
  Direction direction = Direction::maximize;

  /// If set, an average is deleted unless it is among this many best or the `keep_newest` newest.
  std::optional<int64_t> keep_best;
  int64_t keep_newest = 0;
};

/// Stores the score in the ring's state, and deletes the averages that are no longer to be kept.
/// Returns warnings about averages that could not be deleted.
Diagnostics record_score(const ScoreRecord& record, const RunOptions& options);

}  // namespace ckavg
