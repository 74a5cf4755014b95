// Writes candidates and has them scored, so that neither waits for the other.
#pragma once

#include <functional>
#include <memory>

#include "ckavg/search.h"

namespace ckavg {

/// A candidate on the disk, which is deleted with this. Null if it could not be made.
using Written = std::shared_ptr<const std::filesystem::path>;

struct Pipeline {
  /// Called for each index in turn, on another thread, which has a Context of its own.
  std::function<Written(size_t index)> write;

  /// With one job it is called on the caller's thread. With more, each call has another.
  Scorer score;

  /// Called on the caller's thread as each is done, which need not be in order. There is no score
  /// for one that was not written.
  std::function<void(size_t index, std::optional<Score>)> take;

  /// At most `jobs` are scored at once, and one more is on the disk.
  void run(size_t count, size_t jobs, const RunOptions& options) const;
};

}  // namespace ckavg
