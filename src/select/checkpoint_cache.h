#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "select/member.h"

namespace ckavg {

enum class Likeness : uint8_t {
  same,         ///< They have the very same weights.
  related,      ///< Nothing speaks against their being of one training.
  unrelated,    ///< The same architecture from another initialisation.
  other_model,  ///< They have other tensors, or one has no weights.
};

/// Looks into a run's checkpoints, and remembers what it saw. A caller that scans a run again and
/// again keeps one, and tells it what has changed.
class CheckpointCache {
 public:
  /// If set, a checkpoint for which it is false is left out of the run, as one still being written.
  std::function<bool(const Member&, const Profile&)> is_ready;

  /// Fills in its facts or its problem.
  void open(Member& member);
  void open_all(std::span<Member> members);

  /// False also for one that does not open.
  bool holds_weights(const Member& member);

  /// Why its tensors cannot be listed, although its step and its metrics may have been read.
  std::optional<Error> damage_of(const Member& member);

  /// One that does not open counts as related.
  Likeness compare(const Member& a, const Member& b);

  void forget(const std::filesystem::path& path);

 private:
  struct Seen {
    std::optional<Facts> facts;
    std::optional<bool> holds_weights;
    std::optional<Error> damage;
    std::map<std::filesystem::path, Likeness> likeness;  // Both sides have it.
  };

  std::map<std::filesystem::path, Seen> seen_;
};

}  // namespace ckavg
