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
  /// The files of an output folder. Empty if the output is one file.
  std::vector<std::string> names;
  std::vector<Location> inputs;  ///< The output must never replace any of these.
  bool overwrite = false;

  /// Whether to verify the checksums of an earlier output. A caller that only checks the
  /// destination can set this to false, and leave that slow step to the caller that publishes.
  bool reads_earlier_output = true;

  /// Optional, for a caller that chose the output's name itself. Returns whether the existing file
  /// or folder may be replaced. If this callback is set, anything that may not be replaced is
  /// renamed. Without the callback, the output would be refused.
  std::function<bool(const Location&)> is_expendable;
};

/// The place where an output goes. Whatever is already there is checked before the work starts, and
/// again at the moment of replacing it.
class Destination {
 public:
  /// Throws if the output cannot be written there, or would replace something that must be kept.
  /// `options` must outlive this object.
  Destination(Location output, Publication publication, const RunOptions& options);

  /// Starts a draft: an output that stays invisible until it is published.
  [[nodiscard]] std::unique_ptr<Draft> begin();

  /// Commits `draft`. Files that others added to an earlier output folder are kept, under another
  /// name if need be.
  void publish(Draft& draft);

  /// Returns the warnings so far. `publish` can add more.
  [[nodiscard]] const Diagnostics& diagnostics() const { return diagnostics_; }

 private:
  [[nodiscard]] Form form() const { return publication_.names.empty() ? Form::file : Form::folder; }
  void check_kind();
  void check_no_input_is_replaced() const;
  void examine_until_stable(Snapshot files);
  void examine(Snapshot files);
  void move_obstacles_aside();
  void warn_if_unguarded();
  // These two return why the existing file or folder may not be replaced, or "" if it may.
  [[nodiscard]] std::string objection_to_file() const;
  [[nodiscard]] std::string objection_to_folder();
  void plan_to_set_aside(const Location& from, const std::string& stem, const std::string& suffix,
                         const std::string& reason);

  Location path_;
  Publication publication_;
  const RunOptions& options_;
  // The destination's files when this object was constructed.
  Snapshot at_first_;
  // The destination's files when they were last examined.
  Snapshot seen_;
  // Files that others added, which carry over into the new output.
  std::vector<std::string> kept_;
  std::string objection_;  // Why `seen_` may not be replaced. Usually empty.
  // The renames, as (from, to), that must happen before the commit.
  std::vector<std::pair<Location, Location>> moves_;
  Diagnostics diagnostics_;
};

}  // namespace ckavg
