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
  std::string text;    ///< Its name within the run, which may have a slash in it.
  std::string folder;  ///< Listed inputs from different folders are different runs.
  Name name;
  Facts
      facts;  ///< With the metrics in its name, and those of its copies. Empty until it is opened.

  /// The numbered folder that holds only this checkpoint, such as "step_100" for
  /// "step_100/model.pt". It equals `path` if that folder has several files of weights. Usually
  /// empty.
  std::filesystem::path tree;

  /// The stored number that counts progress, where the framework is unknown: see counter.h.
  std::optional<int64_t> counter;

  std::vector<std::string> copies;  ///< The names of other files with the very same weights.

  /// For the metrics that come from outside the checkpoint's own facts: where each was read.
  std::map<std::string, std::string> score_sources;

  /// Why it cannot be read. It still takes its place, so that choosing it fails aloud.
  std::optional<Error> problem;

  /// The run's step or, where it does not count steps, its epoch. Empty if it has no place in the
  /// run.
  std::optional<int64_t> step;
  int64_t offset = Name::kEndOfEpoch;  ///< Tells apart those that have the same `step`.

  /// The member before it is at the same point of training, and has other weights.
  bool is_disputed = false;

  /// It was written after the run's newest checkpoint. That may be by a second training, or by
  /// `cp`.
  bool is_written_late = false;

  [[nodiscard]] bool is_open() const { return facts.profile != nullptr || problem; }
  [[nodiscard]] bool is_tree() const { return tree == path; }
  [[nodiscard]] bool is_numbered() const { return name.kind == Name::Kind::numbered; }
  [[nodiscard]] std::optional<int64_t> epoch() const {
    return name.epoch ? name.epoch : facts.epoch;
  }
};

/// Counts `copy`, which has the same weights, as another name for `kept`.
void absorb_copy(Member& kept, Member& copy);

/// Which of the two is further into training, by the best evidence that both have. Unordered if
/// they have none in common.
std::partial_ordering compare_progress(const Member& a, const Member& b);

/// The same by what they store alone.
std::partial_ordering compare_stored(const Member& a, const Member& b);

}  // namespace ckavg
