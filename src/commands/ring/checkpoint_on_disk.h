#pragma once

#include <optional>
#include <string>

#include "ckavg/options.h"
#include "commands/ring/ring_state.h"
#include "publish/inventory.h"

namespace ckavg {

/// A checkpoint or an average as it is now, to hold against what the ring recorded. Each question
/// reads no more than it must, and only once.
class CheckpointOnDisk {
 public:
  /// `options` must outlive it.
  CheckpointOnDisk(Location path, const RunOptions& options);

  [[nodiscard]] const Location& path() const { return path_; }
  [[nodiscard]] const Inventory& files() const { return files_; }
  [[nodiscard]] bool is_still_current() const { return files_.retaken().versions() == versions_; }

  /// When its weights were written. This and the next two throw if it does not open.
  int64_t modified();

  /// A digest of the versions of only those files that hold its weights.
  const std::string& weight_versions();

  /// Its entry in a state, but for the position, the number and the contents.
  Tracked describe();

  /// True also if other things in it have changed, as when its optimizer was removed.
  bool has_weights_of(const Tracked& recorded);

  /// Whether it is certain that not a byte differs.
  [[nodiscard]] bool is_unchanged_since(const Tracked& recorded) const;

  /// Reads all its tensors, and gives what is wrong with it, if it is damaged.
  [[nodiscard]] std::optional<std::string> find_damage() const;

 private:
  void look_at_weight_files();
  const std::string& weights();

  Location path_;
  const RunOptions* options_;
  Inventory files_;
  std::string versions_;
  std::string weight_versions_;
  int64_t modified_ = 0;
  std::string weights_;
};

}  // namespace ckavg
