// Decides what becomes of each tensor, and finds every mismatch. It writes nothing.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "model/checkpoint.h"

namespace ckavg {

/// How much of the donor is averaged.
enum class AveragedSets : uint8_t {
  /// The output holds the model's weights and nothing else.
  weights_alone,

  /// The output has all that the donor has, with the model and the weights in side files averaged.
  model,

  /// The same, and also the copy of the model that its framework's loader prefers, and an
  /// optimizer's master weights.
  model_and_copy,
};

/// What the plan needs to know of how the inputs are summed.
struct Summing {
  std::shared_ptr<const Arithmetic> arithmetic;  ///< Null for a plain mean.

  /// It is not of the inputs' models, but of the running means that their trainer kept.
  bool of_running_means = false;

  /// It adds to a running average. Small updates would round away in 16 bits, so it widens those.
  bool accumulates = false;
};

struct Plan {
  Weights weights;                ///< The model's, whether they are averaged or kept.
  std::vector<std::string> keys;  ///< Those of the model, and then of all else that is averaged.
  std::vector<ValuePtr> values;  ///< For each of the donor's entries: its mean, or null to keep it.
  std::optional<DType> cast;

  std::vector<std::string> other_keys;           ///< Of the weights that are not averaged.
  std::vector<std::optional<double>> distances;  ///< Of each input from the others.
  Diagnostics diagnostics;

  std::map<std::string, std::string> texts;  ///< New text for side files, such as a config.
  bool outdates_optimizer = false;           ///< Shapes change, so its state would not fit.
};

/// The plan refers to the inputs' tensors, and must not outlive them.
Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options,
               AveragedSets sets = AveragedSets::model_and_copy, Summing sum = {});

}  // namespace ckavg
