#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <vector>

#include "ckavg/error.h"

namespace ckavg {

/// Keeps the paths of the newest few checkpoints, like the class of this name in pytorch/translate.
/// Not thread-safe.
class ManagedCheckpoints {
 public:
  /// Keeps up to `max_num_checkpoints` paths, and throws an Error if that number is below 1. With
  /// `auto_clear`, a checkpoint's files are deleted when its path is evicted.
  ManagedCheckpoints(int64_t max_num_checkpoints, bool auto_clear);

  /// Adds `path` as the newest checkpoint, and evicts the oldest if the list is full. A path that
  /// is already listed, under any spelling, becomes the newest, and nothing is evicted.
  void append(const std::filesystem::path& path);

  /// Returns up to `n` of the newest paths, oldest first. Throws an Error unless `n` is from 1 to
  /// `max_num_checkpoints`.
  [[nodiscard]] std::vector<std::filesystem::path> get_last_n(int64_t n) const;

 private:
  struct Kept {
    std::filesystem::path given;  ///< As the caller spelled the path.
    std::filesystem::path place;  // Absolute, in case the working directory changes.
  };

  int64_t capacity_;
  bool auto_clear_;
  std::deque<Kept> kept_;
};

}  // namespace ckavg
