// What `ring` and `watch` remember, in ckavg-ring.json in the save folder. docs/training-loops.md
// has the format.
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

/// How far training had come.
struct Position {
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  int64_t epoch = 0;
  int64_t offset = kEnd;

  auto operator<=>(const Position&) const = default;
};

/// A checkpoint or an average that the ring knows. It deletes nothing else.
struct Tracked {
  enum class Status : uint8_t {
    current,
    abandoned,    ///< Training was resumed from before it, or it is damaged.
    expired,      ///< It is to be deleted.
    unannounced,  ///< An average that the user's command has yet to see.
    pending,      ///< An average that is written, and is about to be given its name.
    spared,       ///< It is out of the ring, but is never deleted or replaced.
  };

  Location path;  ///< Absolute.
  Position position;
  Status status = Status::current;

  // Digests of it as it was recorded. Any of them may be empty.
  std::string versions;     ///< If this is the same, so are the rest.
  std::string contents;     ///< Of every byte.
  std::string weights;      ///< Of the weights alone.
  std::string fingerprint;  ///< All that version 1 recorded.

  int64_t modified = 0;  ///< When the weights were written.
  int64_t number = 0;    ///< 1 for the first checkpoint of a training, 2 for the next.
  Location link;         ///< The link by which it was named, if it was.

  /// For a running average: "mean", or its decay. Its `number` counts the checkpoints in it.
  std::string running;

  /// For a running average: a digest of the options that say which tensors it is of.
  std::string recipe;

  /// For a checkpoint under a weighting by step: its step, and the step of the checkpoint before
  /// it. The second is recorded because the earlier checkpoint may be pruned while this one is
  /// needed.
  std::optional<int64_t> step;
  std::optional<int64_t> step_before;

  /// It belongs to the ring that this one was copied from. It can be averaged, but not deleted.
  bool is_borrowed = false;

  [[nodiscard]] bool is_live() const {
    return status == Status::current || status == Status::unannounced;
  }

  /// Quicker than comparing the paths, which goes name by name.
  [[nodiscard]] bool is_at(const Location& place) const { return path.native() == place.native(); }
};

struct RingState {
  static constexpr const char* kFileName = "ckavg-ring.json";

  std::string command;  ///< "ring" or "watch". They count positions differently.
  Location folder;      ///< Absolute.

  /// In each list those that are not live come first, and then the live ones from the oldest.
  std::vector<Tracked> checkpoints;
  std::vector<Tracked> averages;

  static RingState parse(std::string_view text);
  [[nodiscard]] std::string to_json() const;
};

/// Puts a list in order again, after a change of status.
void sort_by_age(std::vector<Tracked>& list);

/// Puts `item` into its place in a list, instead of any entry with its path.
void enter(std::vector<Tracked>& list, const Tracked& item);

}  // namespace ckavg
