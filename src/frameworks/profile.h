// A profile describes the checkpoints of one training framework, such as fairseq or Lightning: how
// their files are named, and under which keys they store weights, steps and metrics.
// docs/architecture.md shows how to add a profile.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frameworks/facts.h"
#include "frameworks/name.h"
#include "model/checkpoint.h"

namespace ckavg {

/// What is known about a checkpoint before its framework is recognised.
struct Evidence {
  const std::filesystem::path& path;
  std::string name;  ///< The last component of `path`.
  /// The checkpoint's numbers and text. Every top-level key is present, if only as null.
  const Json& state;
  std::string_view format;

  [[nodiscard]] bool has(std::string_view key) const;
};

/// One of the ways in which a trainer names the files of a run.
struct NameRule {
  enum class Group : uint8_t { epoch, offset, step, metric, score, rank };

  Name::Kind kind;
  const char* pattern;        ///< A regular expression that must match the whole name.
  std::vector<Group> groups;  ///< What each of the pattern's groups holds. A group may be absent.
};

/// Metric values, indexed by the epoch in a checkpoint's name or, if the name has none, by the
/// step.
using MetricsByNumber = std::map<int64_t, std::map<std::string, double>>;

/// One metric of a log.
struct LogColumn {
  std::string file_name;
  std::string metric;
  bool is_event_file = false;
  bool is_table = false;
  bool has_steps = false;  ///< If false, the log's rows have only epochs.
};

/// Only `name` and `recognises` are required. For the fields left unset, the defaults in
/// conventions.h apply.
struct Profile {
  std::string_view name;  ///< The value of "framework" in JSON output.
  bool (*recognises)(const Evidence&);

  /// Reads a checkpoint's step, epoch and metrics into the Facts. The Facts already hold what was
  /// found under common keys such as "global_step", and this function may correct those values.
  void (*read)(const Evidence&, Facts&) = nullptr;

  /// The first rule that matches a name is used. Other names are parsed by their words and numbers.
  std::vector<NameRule> names;

  /// The keys that may hold the weights. They are tried in the order of this list, and the model
  /// is under the first one that the checkpoint has.
  std::vector<std::string> model_keys;

  /// The key of a copy of the model, such as an EMA, that the trainer's loader prefers whenever it
  /// is present. That copy is averaged too.
  std::string preferred_key;

  /// The key under which the trainer keeps the mean of the weights over all of training so far.
  std::string running_mean_key;

  /// True if `model_keys` are prefixes of names in one flat mapping, and not nested mappings.
  bool is_flat = false;

  /// Keys of floating-point tensors that are not weights. They are copied, without a warning, from
  /// the donor (the input that supplies all that is not averaged).
  std::vector<std::string> bookkeeping_keys;

  /// The paths in the checkpoint's state that list the model's class names.
  std::vector<std::string> label_paths;

  /// For messages: how to resume without the optimizer's master weights, such as "with --finetune".
  std::string_view without_masters = "without the optimizer's state";

  /// Returns what a checkpoint lacks because its save did not finish, or "" if it is complete.
  std::string (*missing_part)(const std::filesystem::path& checkpoint) = nullptr;

  /// Throws if an open checkpoint is of a kind that cannot be averaged.
  void (*check)(const Checkpoint&) = nullptr;

  // For a trainer that records its metrics, or the name of its latest checkpoint, in the run's
  // folder.
  MetricsByNumber (*read_metrics)(const std::filesystem::path& run) = nullptr;
  std::string (*read_latest)(const std::filesystem::path& run) = nullptr;

  /// Returns the step of a checkpoint's row in a log or, if the log has no steps, the epoch.
  /// Returns nullopt for a log that this trainer did not write.
  std::optional<int64_t> (*row_in_log)(const LogColumn&, const Name&, const Facts&) = nullptr;

  /// Whether a checkpoint that is one file has master weights in other files beside it.
  bool (*has_masters_beside)(const Checkpoint&) = nullptr;

  [[nodiscard]] bool is_known() const { return !name.empty(); }
};

/// Returns the profile for checkpoints of no known framework. Its `name` is empty.
const Profile& unknown_framework();

/// Returns the first profile that recognises the checkpoint, or else `unknown_framework()`.
const Profile& recognise(const std::filesystem::path& path, const Metadata& metadata);

Facts read_facts(const std::filesystem::path& path, const Metadata& metadata);

}  // namespace ckavg
