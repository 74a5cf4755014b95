// Finds the checkpoints of a run and puts them in order. It takes these steps, each with a file:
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

  /// Oldest first. It lacks those that their names show to be too old for the selection.
  std::vector<Member> members;
  size_t unopened = 0;

  std::vector<Member> unplaced;   ///< Of the series, but nothing says where in it they belong.
  std::vector<Member> outsiders;  ///< Lone checkpoints that are not of the series.

  Diagnostics diagnostics;
  Diagnostics doubts;  ///< About the order. They do not matter to a choice by metric.

  std::filesystem::path root;  ///< The folder that the user named, which `folder` may be below.

  /// The scores come from logs or other files, which may lack the best checkpoint's.
  bool scores_are_elsewhere = false;

  /// The metrics that were seen in such files, for a message that lists the choices.
  std::set<std::string> other_metrics;

  /// Names, by the reason for which they cannot matter.
  std::map<std::string, std::vector<std::string>> passed_over;

  void pass_over(const Member& member, const std::string& reason) {
    passed_over[reason].push_back(member.text);
  }

  /// The diagnostics, and a note for each reason to pass over.
  [[nodiscard]] Diagnostics findings() const;
};

/// `inputs` is one folder, or the checkpoints themselves. With an empty selection it opens them
/// all.
Run scan_run(const std::vector<std::filesystem::path>& inputs, const Selection& selection,
             CheckpointCache& cache);

/// Whether the selection goes by a metric, and so needs every checkpoint's.
inline bool uses_metric(const Selection& selection) {
  return selection.best || selection.until_best;
}

}  // namespace ckavg
