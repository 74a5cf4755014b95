#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <vector>

#include "ckavg/error.h"

namespace ckavg {

/// The paths of the newest few checkpoints, as in pytorch/translate. It is not thread-safe.
class ManagedCheckpoints {
 public:
  /// With `auto_clear`, a checkpoint is deleted when it leaves. A capacity below 1 is an Error.
  ManagedCheckpoints(int64_t max_num_checkpoints, bool auto_clear);

  /// Adds the newest. When the ring is full, the oldest leaves. A path that is already there, under
  /// any spelling, moves to the newest place and nothing is deleted.
  void append(const std::filesystem::path& path);

  /// Up to `n` of the newest, oldest first. An `n` outside 1 to the capacity is an Error.
  [[nodiscard]] std::vector<std::filesystem::path> get_last_n(int64_t n) const;

 private:
  struct Kept {
    std::filesystem::path given;
    std::filesystem::path place;  // Absolute, in case the program changes its folder.
  };

  int64_t capacity_;
  bool auto_clear_;
  std::deque<Kept> kept_;
};

}  // namespace ckavg
