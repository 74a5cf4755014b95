// Finds the checkpoints of a run and puts them in order. Each stage has its own source file:
//
//   walk         which folder below the run holds the checkpoints
//   candidates   what in the folder is a checkpoint, and which framework wrote it
//   series       which of them are the one training that is meant
//   run          which of those need to be opened
//   run_order    their order, with each copy counted once
//   scores       the metric of each, if the selection goes by one
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/diagnostics.h"
#include "ckavg/options.h"
#include "frameworks/profile.h"
#include "select/checkpoint_cache.h"

namespace ckavg {

struct Run {
  std::string label;             ///< For messages: the quoted folder, or "the inputs".
  std::filesystem::path folder;  ///< Empty for listed inputs.
  const Profile* profile = &unknown_framework();

  /// Oldest first. Omits the checkpoints whose names show that the selection cannot take them.
  std::vector<Member> members;

  /// How many checkpoints `members` omits for that reason.
  size_t unopened = 0;

  std::vector<Member> unplaced;  ///< Checkpoints of the series whose position in it is unknown.

  /// Checkpoints in the folder whose names are unlike those of the run's series, such as a
  /// "teacher.pt" beside "epoch1.pt" and "epoch2.pt".
  std::vector<Member> outsiders;

  Diagnostics diagnostics;

  /// Warnings that the checkpoints may be in the wrong order. They are not shown if the checkpoints
  /// are chosen by their scores, as with --best, since the order then does not matter.
  Diagnostics doubts;

  std::filesystem::path root;  ///< The folder that the user named, which `folder` may be below.

  /// True if the scores come from logs or other files, which may lack the best checkpoint's score.
  bool scores_are_elsewhere = false;

  /// The metric names seen outside `Facts::metrics`, for a message that lists the choices.
  std::set<std::string> other_metrics;

  /// The names of the folder's files and subfolders that were skipped. Each key is the reason why
  /// those names cannot affect which checkpoints are chosen.
  std::map<std::string, std::vector<std::string>> passed_over;

  void pass_over(const Member& member, const std::string& reason) {
    passed_over[reason].push_back(member.text);
  }

  /// Returns `diagnostics`, plus one note for each reason in `passed_over`.
  [[nodiscard]] Diagnostics findings() const;
};

/// Finds, opens and orders the checkpoints that `selection` may need. If no field of `selection` is
/// set, opens every checkpoint. `inputs` is one folder, or a list of checkpoints.
Run scan_run(const std::vector<std::filesystem::path>& inputs, const Selection& selection,
             CheckpointCache& cache);

/// Returns whether the selection ranks by a metric, and so needs every checkpoint's score.
inline bool uses_metric(const Selection& selection) {
  return selection.best || selection.until_best;
}

}  // namespace ckavg
