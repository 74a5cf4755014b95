// Facts read from a checkpoint's content, as opposed to its name: how far training had got, and the
// scores at that point.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "ckavg/options.h"

namespace ckavg {

struct Profile;

struct Facts {
  const Profile* profile = nullptr;  ///< Null only if the checkpoint was not read.
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::map<std::string, double> metrics;

  /// Only for a framework that has no profile: every number stored outside a config, by a path such
  /// as "stats/steps". Any of these may be the step or a score.
  std::map<std::string, double> numbers;

  /// If `step` was not found under a usual key: an entry of `numbers` whose key names a step count.
  std::optional<int64_t> counter;

  /// The step under which the framework logs this checkpoint's scores, which may differ from
  /// `step`.
  std::optional<int64_t> logged_step;

  /// The time of the save in seconds, if the framework orders its checkpoints by time.
  std::optional<double> saved_at;

  /// The metric by which the trainer ranks checkpoints, or several candidates if that is ambiguous.
  std::set<std::string> monitored;
  std::map<std::string, Direction> directions;

  /// By step, a checksum of what the training logged. Checkpoints of one training agree on every
  /// step that both have.
  std::map<int64_t, uint32_t> history;

  /// The seed, the learning rate and the like, as text that is only compared for equality.
  std::string settings;

  bool is_average = false;

  /// The save did not finish, and the trainer's own loader would pass over it.
  bool is_unfinished = false;

  /// The number of steps that the running mean under `Profile::running_mean_key` covers.
  std::optional<int64_t> steps_in_mean;

  /// If the file is a snapshot of one of several averages that the trainer keeps, the index of that
  /// average, from 0.
  std::optional<int64_t> snapshot_of;

  /// Notes that the run ranks by `metric`, and this checkpoint's value if it has one.
  void monitor(const std::string& metric, std::optional<double> value) {
    monitored.insert(metric);
    if (value) metrics[metric] = *value;
  }
};

}  // namespace ckavg
