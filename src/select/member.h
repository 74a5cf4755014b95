// `Member` holds what selection knows about one checkpoint of a run. The functions below compare
// how far into training two members are.
#pragma once

#include <compare>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/error.h"
#include "frameworks/facts.h"
#include "frameworks/name.h"

namespace ckavg {

/// One checkpoint of a run.
struct Member {
  std::filesystem::path path;
  std::string text;    ///< The name within the run, which may contain a slash.
  std::string folder;  ///< Listed inputs from different folders are different runs.
  Name name;
  /// Empty until the checkpoint is opened. The metrics include the scores in its name, and the
  /// scores of its copies.
  Facts facts;

  /// The numbered folder that holds only this checkpoint, such as "step_100" for
  /// "step_100/model.pt". Equals `path` if the folder has several files of weights, and so is
  /// itself the checkpoint. Usually empty.
  std::filesystem::path tree;

  /// The stored number that counts progress, where the framework is unknown: see counter.h.
  std::optional<int64_t> counter;

  std::vector<std::string> copies;  ///< The names of other files with the very same weights.

  /// Maps a metric's name to the log or table that it was read from. A metric that is stored in the
  /// checkpoint itself has no entry.
  std::map<std::string, std::string> score_sources;

  /// The error, if the checkpoint cannot be read. The member keeps its position in the run, so that
  /// choosing it fails instead of silently taking another checkpoint.
  std::optional<Error> problem;

  /// The checkpoint's step or, if the run does not count steps, its epoch. Empty if its position in
  /// the run is unknown.
  std::optional<int64_t> step;
  int64_t offset = Name::kEndOfEpoch;  ///< Orders members that have the same `step`.

  /// True if the preceding member is at the same point of training, but has different weights.
  bool is_disputed = false;

  /// True if the file was modified later than the run's checkpoint with the highest step, perhaps
  /// by a second training or by `cp`.
  bool is_written_late = false;

  [[nodiscard]] bool is_open() const { return facts.profile != nullptr || problem; }
  [[nodiscard]] bool is_tree() const { return tree == path; }
  [[nodiscard]] bool is_numbered() const { return name.kind == Name::Kind::numbered; }
  [[nodiscard]] std::optional<int64_t> epoch() const {
    return name.epoch ? name.epoch : facts.epoch;
  }
};

/// Records `copy`, which has the same weights, as another name for `kept`, and merges its metrics.
void absorb_copy(Member& kept, Member& copy);

/// Compares how far into training two members are, by the best evidence that both have in their
/// names or contents. Returns `unordered` if they have no evidence in common.
std::partial_ordering compare_progress(const Member& a, const Member& b);

/// Like `compare_progress`, but uses only stored values, and ignores the names.
std::partial_ordering compare_stored(const Member& a, const Member& b);

}  // namespace ckavg
