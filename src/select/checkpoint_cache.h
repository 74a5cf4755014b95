#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "select/member.h"

namespace ckavg {

/// How the weights of two checkpoints compare, from most to least alike.
enum class Likeness : uint8_t {
  same,         ///< The weights are identical.
  related,      ///< The weights may come from one training: nothing shows otherwise.
  unrelated,    ///< The same architecture from another initialisation.
  other_model,  ///< The tensors differ in name, shape or type, or one side has no weights.
};

/// Opens and compares a run's checkpoints, and caches the results by path. A caller that scans a
/// run repeatedly keeps one cache, and calls `forget` for each path that has changed.
class CheckpointCache {
 public:
  /// Optional callback, set when a run is watched. If it returns false, the checkpoint counts as
  /// still being written, and is left out of the run.
  std::function<bool(const Member&, const Profile&)> is_ready;

  /// Fills in `member.facts` or, if the checkpoint cannot be read, `member.problem`.
  void open(Member& member);
  void open_all(std::span<Member> members);

  /// Returns whether the checkpoint has floating-point weights. Returns false if it does not open.
  bool holds_weights(const Member& member);

  /// Returns the error if corruption keeps the checkpoint's tensors from being listed. Its step and
  /// metrics may be readable even so.
  std::optional<Error> damage_of(const Member& member);

  /// Compares the weights of two checkpoints. Returns `related` if either does not open.
  Likeness compare(const Member& a, const Member& b);

  /// Drops all cached results that involve `path`.
  void forget(const std::filesystem::path& path);

 private:
  struct Seen {
    std::optional<Facts> facts;
    std::optional<bool> holds_weights;
    std::optional<Error> damage;
    std::map<std::filesystem::path, Likeness> likeness;  // Cached under both paths of each pair.
  };

  std::map<std::filesystem::path, Seen> seen_;
};

}  // namespace ckavg
