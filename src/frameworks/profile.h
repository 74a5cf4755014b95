// A profile says what one trainer's names, keys and files mean. docs/architecture.md shows how to
// add one.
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

/// All that is known of a checkpoint before its framework is.
struct Evidence {
  const std::filesystem::path& path;
  std::string name;   ///< Without its folder.
  const Json& state;  ///< Its numbers and text. Every key at its top is there, if only as null.
  std::string_view format;

  [[nodiscard]] bool has(std::string_view key) const;
};

/// One of the ways in which a trainer names the files of a run.
struct NameRule {
  enum class Group : uint8_t { epoch, offset, step, metric, score, rank };

  Name::Kind kind;
  const char* pattern;        ///< It must match the whole name.
  std::vector<Group> groups;  ///< What each of the pattern's groups holds. A group may be absent.
};

/// By the epoch in a checkpoint's name or, if that has none, by the step.
using MetricsByNumber = std::map<int64_t, std::map<std::string, double>>;

/// One metric of a log.
struct LogColumn {
  std::string file_name;
  std::string metric;
  bool is_event_file = false;
  bool is_table = false;
  bool has_steps = false;  ///< Otherwise its rows have only epochs.
};

/// Only the first two fields are required. What is left out follows the common conventions.
struct Profile {
  std::string_view name;  ///< As the JSON's "framework" gives it.
  bool (*recognises)(const Evidence&);

  /// Adds to the facts that the conventions found, or corrects them.
  void (*read)(const Evidence&, Facts&) = nullptr;

  /// The first that matches counts. Any other name is read by its words and numbers.
  std::vector<NameRule> names;

  /// Where the weights are. The first of these that a checkpoint has is its model.
  std::vector<std::string> model_keys;

  /// A copy of the model, such as an EMA, that the trainer's loader reads whenever it is there. It
  /// is averaged too.
  std::string preferred_key;

  /// Where it keeps the mean of the weights over all of training so far.
  std::string running_mean_key;

  /// Its `model_keys` are the starts of names in one flat mapping.
  bool is_flat = false;

  /// Keys of floating tensors that are no weights, and stay the donor's without a warning.
  std::vector<std::string> bookkeeping_keys;

  /// Where its state lists the names of the model's classes.
  std::vector<std::string> label_paths;

  /// How to resume without the optimizer's master weights, as in "with --finetune".
  std::string_view without_masters = "without the optimizer's state";

  /// What a checkpoint lacks because its save did not finish. Empty if it is complete.
  std::string (*missing_part)(const std::filesystem::path& checkpoint) = nullptr;

  /// Throws if an open checkpoint is of a kind that cannot be averaged.
  void (*check)(const Checkpoint&) = nullptr;

  // For a trainer that keeps these in the run's folder, beside its checkpoints.
  MetricsByNumber (*read_metrics)(const std::filesystem::path& run) = nullptr;
  std::string (*read_latest)(const std::filesystem::path& run) = nullptr;

  /// The step of a checkpoint's row in a log or, if the log has no steps, the epoch. Empty for a
  /// log that this trainer did not write.
  std::optional<int64_t> (*row_in_log)(const LogColumn&, const Name&, const Facts&) = nullptr;

  /// Whether a checkpoint that is one file has master weights in other files beside it.
  bool (*has_masters_beside)(const Checkpoint&) = nullptr;

  [[nodiscard]] bool is_known() const { return !name.empty(); }
};

/// The profile for a checkpoint of no framework that ckavg knows. It has no name.
const Profile& unknown_framework();

const Profile& recognise(const std::filesystem::path& path, const Metadata& metadata);

Facts read_facts(const std::filesystem::path& path, const Metadata& metadata);

}  // namespace ckavg
