// What `ring` and `watch` remember, in ckavg-ring.json in the save folder. docs/training-loops.md
// has the format.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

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
  };

  std::filesystem::path path;  ///< Absolute.
  Position position;
  std::string fingerprint;  ///< Empty while an average is being written.
  Status status = Status::current;

  /// Whether the path still holds what was recorded.
  [[nodiscard]] bool is_intact() const;
};

struct RingState {
  static constexpr const char* kFileName = "ckavg-ring.json";

  std::string command;               ///< "ring" or "watch". They count positions differently.
  std::filesystem::path folder;      ///< Absolute.
  std::vector<Tracked> checkpoints;  ///< Oldest first, as are the averages.
  std::vector<Tracked> averages;

  static RingState parse(std::string_view text);
  [[nodiscard]] std::string to_json() const;

  /// Makes the paths follow the folder, if it was moved or copied since the state was stored.
  void move_to(const std::filesystem::path& new_folder);
};

}  // namespace ckavg
