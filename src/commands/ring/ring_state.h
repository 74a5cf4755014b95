// The state that `ring` and `watch` keep between calls, in ckavg-ring.json in the save folder.
// docs/training-loops.md has the format.
#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "store/store.h"

namespace ckavg {

/// The point in training at which a checkpoint was saved.
struct Position {
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  int64_t epoch = 0;      ///< For `watch`, this is the step.
  int64_t offset = kEnd;  ///< The batch within the epoch, or kEnd for the epoch's end.

  auto operator<=>(const Position&) const = default;
};

/// The state's entry for one checkpoint or average. The ring deletes only files that have an entry.
struct Tracked {
  enum class Status : uint8_t {
    current,
    abandoned,    ///< Damaged, or obsolete because training resumed from an earlier point.
    expired,      ///< Due to be deleted.
    unannounced,  ///< An average for which `on_average` of `watch` has not yet returned.
    pending,      ///< An average that is written, and is about to be published.
    spared,       ///< Not in use, but never deleted or replaced.
  };

  Location path;  ///< Absolute.
  Position position;
  Status status = Status::current;

  // Digests of the files when the entry was made. Any of them may be empty.
  std::string versions;     ///< Of sizes and times. If this matches, so do the other digests.
  std::string contents;     ///< Of every byte.
  std::string weights;      ///< Of the weights alone.
  std::string fingerprint;  ///< The only digest in version 1 of the state.

  int64_t modified = 0;  ///< When the weights were written.
  int64_t number = 0;    ///< 1 for the first checkpoint of a training, 2 for the next.
  Location link;         ///< The symbolic link by which the caller named the checkpoint, if any.

  /// For a running average: "mean", or the decay. `number` is then how many checkpoints the average
  /// includes.
  std::string running;

  /// For a running average: a digest of the options that choose which tensors are averaged.
  std::string recipe;

  /// For a checkpoint under a weighting by step: its step, and the step of the checkpoint before
  /// it. The second is recorded because the earlier checkpoint may be pruned while this one is
  /// needed.
  std::optional<int64_t> step;
  std::optional<int64_t> step_before;

  /// The file belongs to the ring that this ring was copied from, so may be averaged but not
  /// deleted.
  bool is_borrowed = false;

  std::optional<double> score;  ///< For an average, the score that the caller recorded.

  /// Returns whether the entry is part of the training's current history.
  [[nodiscard]] bool is_live() const {
    return status == Status::current || status == Status::unannounced;
  }

  /// Compares the paths as strings, which is faster than comparing them component by component.
  [[nodiscard]] bool is_at(const Location& place) const { return path.native() == place.native(); }
};

/// Returns the status as the state file spells it.
std::string_view name_of(Tracked::Status status);

struct RingState {
  static constexpr const char* kFileName = "ckavg-ring.json";

  std::string command;  ///< "ring" or "watch". The two commands count positions differently.
  Location folder;      ///< The save folder, as an absolute path.

  /// In each list the entries that are not live come first, and then the live ones, oldest first.
  std::vector<Tracked> checkpoints;
  std::vector<Tracked> averages;

  static RingState parse(std::string_view text);
  [[nodiscard]] std::string to_json() const;
};

/// Restores the order of one of RingState's lists after a change of status.
void sort_by_age(std::vector<Tracked>& list);

/// Inserts `item` into one of RingState's lists, in order, replacing any entry with the same path.
void enter(std::vector<Tracked>& list, const Tracked& item);

}  // namespace ckavg
