// What a checkpoint's content says of it: how far training was, and how good it was then.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ckavg/options.h"
#include "model/checkpoint.h"

namespace ckavg {

struct Facts {
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::map<std::string, double> metrics;
  std::string monitored;               ///< The metric by which the run itself ranks checkpoints.
  std::optional<Direction> direction;  ///< Of that metric.
  bool is_average = false;
};

Facts read_facts(const std::filesystem::path& path, const Metadata& metadata);

/// The stored step, or else the number in the name.
std::optional<int64_t> step_of(const std::filesystem::path& path, const Metadata& metadata);

/// The metrics by epoch that a run keeps beside its checkpoints rather than in them, as ESPnet
/// does.
std::map<int64_t, std::map<std::string, double>> read_epoch_metrics(
    const std::filesystem::path& run);

/// What a metric's name implies: "val_loss" is minimised and "bleu" maximised.
std::optional<Direction> direction_by_name(std::string_view metric);

}  // namespace ckavg
