// Overlaps the writing of a search's next candidate with the scoring of earlier ones.
#pragma once

#include <functional>
#include <memory>

#include "ckavg/search.h"

namespace ckavg {

/// The path of a candidate on the disk. Destroying the last copy of the pointer deletes the
/// candidate. Null if the candidate could not be written.
using CandidatePath = std::shared_ptr<const std::filesystem::path>;

struct Pipeline {
  /// Writes one candidate. Called for each index in turn, on a background thread with its own
  /// Context.
  std::function<CandidatePath(size_t index)> write;

  /// With one job, called on the caller's thread. With more, each call gets its own thread.
  Scorer score;

  /// Receives each result on the caller's thread, not necessarily in order. The score is empty if
  /// the candidate was not written.
  std::function<void(size_t index, std::optional<Score>)> take;

  /// Processes candidates 0 to `count` - 1. At most `jobs` are scored at once, while one more is
  /// written.
  void run(size_t count, size_t jobs, const RunOptions& options) const;
};

}  // namespace ckavg
