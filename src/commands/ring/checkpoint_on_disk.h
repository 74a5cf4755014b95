#pragma once

#include <optional>
#include <string>

#include "ckavg/options.h"
#include "commands/ring/ring_state.h"
#include "publish/inventory.h"

namespace ckavg {

/// The current state of a checkpoint or an average in storage, for comparison with its entry in the
/// ring's state. The methods read as little as they can, and cache what they learn of the weights.
class CheckpointOnDisk {
 public:
  /// `options` must outlive this object.
  CheckpointOnDisk(Location path, const RunOptions& options);

  [[nodiscard]] const Location& path() const { return path_; }
  [[nodiscard]] const Inventory& files() const { return files_; }

  /// Returns whether the files are unchanged since this object was constructed.
  [[nodiscard]] bool is_still_current() const { return files_.retaken().versions() == versions_; }

  /// Returns the time when the weights were written. `modified`, `weight_versions` and `describe`
  /// throw if the checkpoint cannot be opened.
  int64_t modified();

  /// Returns a digest of the versions (size, time and tag) of the files that hold the weights.
  const std::string& weight_versions();

  /// Returns an entry for the ring's state. The caller fills in `position`, `number` and
  /// `contents`.
  Tracked describe();

  /// Returns whether the weights are the recorded ones, even if something else has changed, as when
  /// the optimizer was removed.
  bool has_weights_of(const Tracked& recorded);

  /// Returns true only if every byte is certain to be as recorded.
  [[nodiscard]] bool is_unchanged_since(const Tracked& recorded) const;

  /// Reads and verifies every tensor. Returns the error message if the checkpoint is damaged.
  [[nodiscard]] std::optional<std::string> find_damage() const;

 private:
  void stat_weight_files();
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
