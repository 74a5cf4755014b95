#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/diagnostics.h"
#include "ckavg/options.h"
#include "store/store.h"

namespace ckavg {

/// What is about to be published, and what it may replace.
struct Publication {
  std::vector<std::string> names;  ///< Of a folder's files. None for an output that is one file.
  std::vector<Location> inputs;    ///< These are never replaced.
  bool overwrite = false;

  /// False for a caller that only checks, and can leave the slow part to the one that publishes.
  bool reads_earlier_output = true;

  /// For a caller that chose the output's name itself: whether what is there may go. If this is
  /// set, what may not go is given another name, where otherwise the output would be refused.
  std::function<bool(const Location&)> is_expendable;
};

/// Where an output goes. It is checked before the work, and again at the moment of replacing it.
class Destination {
 public:
  /// Throws if the output cannot be written there, or would replace what it may not. `options` must
  /// outlive it.
  Destination(Location output, Publication publication, const RunOptions& options);

  [[nodiscard]] std::unique_ptr<Draft> begin();

  /// Files that others added to a folder stay in it, under another name if need be.
  void publish(Draft& draft);

  /// Publishing can add to these.
  [[nodiscard]] const Diagnostics& diagnostics() const { return diagnostics_; }

 private:
  [[nodiscard]] Form form() const { return publication_.names.empty() ? Form::file : Form::folder; }
  void check_kind();
  void check_spares_inputs() const;
  void look(Snapshot files);
  void examine(Snapshot files);
  void make_way();
  void warn_if_unguarded();
  [[nodiscard]] std::string object_to_file() const;
  [[nodiscard]] std::string object_to_folder();
  void plan_to_set_aside(const Location& from, const std::string& stem, const std::string& suffix,
                         const std::string& reason);

  Location path_;
  Publication publication_;
  const RunOptions& options_;
  Snapshot at_first_;
  Snapshot seen_;
  std::vector<std::string> kept_;
  std::string objection_;  // Why what was seen may not be replaced. Usually empty.
  std::vector<std::pair<Location, Location>>
      moves_;  // What has to get out of the way, and where to.
  Diagnostics diagnostics_;
};

}  // namespace ckavg
