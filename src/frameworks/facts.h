// What a checkpoint's content says of it: how far training was, and how good it was then.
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

  /// From a framework that has no profile: every number that is stored outside a config, by a path
  /// such as "stats/steps". Any of them may be the step or a score.
  std::map<std::string, double> numbers;

  /// One of `numbers` whose key says that it counts steps, if `step` is not under a usual key.
  std::optional<int64_t> counter;

  /// The step under which the framework logs this checkpoint's scores, if that is not `step`.
  std::optional<int64_t> logged_step;

  /// The time of the save in seconds, from a framework that orders its checkpoints by that.
  std::optional<double> saved_at;

  /// The metric by which the run itself ranks checkpoints. Several, where there is no telling
  /// which.
  std::set<std::string> monitored;
  std::map<std::string, Direction> directions;

  /// By step, a checksum of what the training logged. Checkpoints of one training agree on every
  /// step that both have.
  std::map<int64_t, uint32_t> history;

  /// The seed, the learning rate and the like, as text that is equal when they are.
  std::string settings;

  bool is_average = false;

  /// How many steps the mean under its profile's `running_mean_key` is of.
  std::optional<int64_t> steps_in_mean;

  /// For a snapshot of one of several averages that a training keeps: which one, from 0.
  std::optional<int64_t> snapshot_of;

  /// Notes that the run ranks by `metric`, and this checkpoint's value if it has one.
  void monitor(const std::string& metric, std::optional<double> value) {
    monitored.insert(metric);
    if (value) metrics[metric] = *value;
  }
};

}  // namespace ckavg
