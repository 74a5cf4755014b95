#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/diagnostic.h"
#include "ckavg/error.h"
#include "ckavg/options.h"

namespace ckavg {

struct TensorCounts {
  uint64_t averaged = 0;
  uint64_t kept = 0;  ///< With the donor's values.
  uint64_t dropped = 0;
};

/// A group of the donor's tensors, such as the model, an EMA or an optimizer's state.
struct TensorSet {
  std::string key;     ///< As `AverageOptions::keys` takes it. Empty for the top level.
  std::string role;    ///< "weights", "optimizer" or "bookkeeping".
  std::string reason;  ///< Why the set has its role, and why any weights are not averaged.
  uint64_t tensors = 0;
  uint64_t averaged = 0;
};

/// The value by which one input was ranked.
struct InputScore {
  std::filesystem::path path;  ///< The input's.
  std::string metric;
  double value = 0;
  std::string source;  ///< Where the value was read, such as a log's name, tag and step.
};

/// The settings with which some tensors were merged.
struct TensorMix {
  std::vector<std::string> names;
  std::vector<double> weights;    ///< One for each input, before they are scaled to sum to 1.
  std::vector<double> densities;  ///< One for each input. Empty unless the method drops elements.
  double scale = 1;
  bool normalize = true;
};

struct AverageResult {
  std::filesystem::path output;
  uint64_t output_bytes = 0;
  std::vector<AveragedInput> inputs;  ///< In the order of the sum.
  size_t donor = 0;                   ///< The input that supplied all that was not averaged.
  TensorCounts tensors;
  std::vector<std::string> keys;        ///< Where the averaged weights are.
  std::vector<std::string> other_keys;  ///< Where there are weights that were not averaged.
  std::vector<std::string> notes;       ///< What was passed over, and why.
  std::vector<std::string> warnings;
  std::vector<Diagnostic> diagnostics;  ///< The notes and the warnings again, with their codes.
  std::string framework;                ///< The one that wrote the donor. Empty if it is unknown.

  /// Where the weights came from: "uniform", "listed", or the text of `AverageOptions::weighting`.
  std::string weighting;

  std::vector<TensorSet> sets;     ///< Each of the donor's tensors is in one.
  std::vector<InputScore> scores;  ///< Empty unless the inputs were chosen by a metric.

  std::filesystem::path base;  ///< Empty unless the inputs were merged into a base.
  Method method = Method::mean;

  /// Empty unless the settings may differ from tensor to tensor, as under `weights_for`.
  std::vector<TensorMix> mixes;
};

/// Averages checkpoints, or those that `options.selection` chooses from a run, into `output`.
///
/// The output appears whole or not at all. On any failure this throws an Error, and leaves an
/// earlier output as it was. Several threads may call it at once.
AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options = {});

/// Publishes `output` once every `Part` of it has been written, from one plan. Otherwise it throws,
/// and names the parts that are missing or differ.
AverageResult commit(const std::filesystem::path& output, const RunOptions& options = {});

}  // namespace ckavg
