// Averages checkpoint files. Any path may be a URL.
//
// The "donor" is the input that supplies everything that is not averaged, such as the optimizer's
// state, the step and the config. By default the output is a copy of the donor, with the weights
// replaced by their means.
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

/// How many of the donor's tensors were averaged, kept and dropped.
struct TensorCounts {
  uint64_t averaged = 0;  ///< Computed from the inputs.
  uint64_t kept = 0;      ///< Written with the donor's values.
  uint64_t dropped = 0;   ///< Left out of the output.
};

/// A group of the donor's tensors, such as the model, an EMA or an optimizer's state.
struct TensorSet {
  std::string key;        ///< The set's name, for `AverageOptions::keys`. Empty for the top level.
  std::string role;       ///< "weights", "optimizer" or "bookkeeping".
  std::string reason;     ///< Why the set has this role and, for weights, why any are not averaged.
  uint64_t tensors = 0;   ///< How many tensors the set has.
  uint64_t averaged = 0;  ///< How many of the set's tensors were averaged.
};

/// The value of the metric by which one input was ranked.
struct InputScore {
  std::filesystem::path path;  ///< The input's path.
  std::string metric;          ///< The metric's name, such as "eval_loss".
  double value = 0;
  std::string source;  ///< Where the value was read, such as a log's name, tag and step.
};

/// A group of tensors that were merged with the same settings, and those settings.
struct TensorMix {
  std::vector<std::string> names;  ///< The tensors' names.
  std::vector<double> weights;     ///< One for each input, before any normalization.

  /// The fraction kept of each input's change. Empty unless the method is TIES or DARE.
  std::vector<double> densities;

  double scale = 1;       ///< The multiplier of the merged change.
  bool normalize = true;  ///< Whether the weighted sum was divided by the sum of the weights.
};

/// Describes a finished average or, after a dry run, the average that would be written.
struct AverageResult {
  std::filesystem::path output;  ///< The file or folder that was written.
  uint64_t output_bytes = 0;  ///< The output's size. For a `Part`, the size of that part's files.
  std::vector<AveragedInput> inputs;  ///< In the order in which the inputs were summed.

  /// The donor's index in `inputs`. If `base` is set, the base acts as the donor instead.
  size_t donor = 0;

  TensorCounts tensors;

  /// The keys of the tensor sets that were averaged, such as "model".
  std::vector<std::string> keys;

  /// The keys of other sets of weights, which were not averaged.
  std::vector<std::string> other_keys;

  /// Messages that only explain the result, such as what was skipped.
  std::vector<std::string> notes;

  /// Messages that mean that the output may not be what you wanted.
  std::vector<std::string> warnings;

  std::vector<Diagnostic> diagnostics;  ///< The notes and the warnings again, with their codes.
  std::string framework;                ///< The framework that wrote the donor. Empty if unknown.

  /// How the inputs' weights were chosen: "uniform", "listed" if they were given one by one, or the
  /// text of `AverageOptions::weighting`.
  std::string weighting;

  /// The donor's tensors in groups. Each tensor is in exactly one set.
  std::vector<TensorSet> sets;

  std::vector<InputScore> scores;  ///< Empty unless the inputs were chosen by a metric.

  std::filesystem::path base;    ///< The base model. Empty unless the inputs were merged into one.
  Method method = Method::mean;  ///< How the inputs were combined.

  /// The settings of each group of tensors. Empty unless settings can differ from tensor to tensor,
  /// as with `AverageOptions::weights_for` or a mergekit file.
  std::vector<TensorMix> mixes;
};

/// Averages the checkpoints in `inputs` into `output`. If `options.selection` is set, `inputs` may
/// name a run (the folder in which a training saves its checkpoints) to choose from.
///
/// The output appears whole or not at all. On any failure this function throws an Error, and leaves
/// an earlier output as it was. Several threads may call the function at once.
AverageResult average(const std::vector<std::filesystem::path>& inputs,
                      const std::filesystem::path& output, const AverageOptions& options = {});

/// Assembles and publishes an output that was written in parts (see `AverageOptions::part`).
/// Throws, and names the parts at fault, if a part is missing or was made from other inputs or
/// options.
AverageResult commit(const std::filesystem::path& output, const RunOptions& options = {});

}  // namespace ckavg
