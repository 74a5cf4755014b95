// Decides what becomes of each of the donor's tensors, and finds every mismatch between the inputs.
// The donor is the input that supplies everything that is not averaged. Planning writes nothing.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "ckavg/average.h"
#include "model/checkpoint.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Which of the donor's sets of weights are averaged.
enum class AveragedSets : uint8_t {
  /// The model's weights, which are all that the output holds.
  weights_alone,

  /// The model's weights and those in side files. The output also has the rest of the donor.
  model,

  /// As `model`, and also an optimizer's master weights and every further set of weights, such as
  /// an EMA.
  all,
};

struct Plan {
  Weights weights;                ///< The model's tensors, whether they are averaged or kept.
  std::vector<std::string> keys;  ///< The model's keys, and then those of the other averaged sets.
  std::vector<ValuePtr>
      values;                 ///< For each of the donor's entries: its value, or null to keep it.
  std::optional<DType> cast;  ///< The dtype of the averaged floating tensors, if it changes.

  std::vector<TensorSet> sets;  ///< The role of each of the donor's sets, and the reason.
  std::vector<std::string> optimizer_keys;       ///< For `Changes::optimizer_keys`.
  std::vector<std::string> other_keys;           ///< The keys of the sets that are not averaged.
  std::vector<std::optional<double>> distances;  ///< Each input's distance from the others.
  Diagnostics diagnostics;

  std::map<std::string, std::string> texts;  ///< New contents for side files, such as a config.
  bool outdates_optimizer = false;  ///< Shapes change, so the optimizer's state would not fit.

  std::vector<TensorMix> mixes;  ///< For AverageResult::mixes.

  /// All the tensors of the output's model, if that model has tensors or shapes that the donor
  /// cannot hold. Otherwise empty.
  std::vector<NamedValue> grown_model;

  /// The folder whose tokenizer replaces the donor's. Usually empty.
  std::filesystem::path tokenizer_folder;

  /// Names the cases in this plan that an earlier release computed differently from the same
  /// options. The names join the recipe's digest, so that scores and --part outputs that such a
  /// release stored are not reused for this plan. Most plans have none.
  std::set<std::string_view> corrections;

  /// Returns the keys of the sets that are averaged besides the model.
  [[nodiscard]] std::span<const std::string> further_keys() const {
    return std::span(keys).subspan(weights.keys.size());
  }

  /// Returns the `corrections` as text to append to a digest.
  [[nodiscard]] std::string describe_corrections() const;
};

/// `weights` has one factor for each input. `oldest_first` lists the inputs' indexes, oldest first,
/// if the inputs are known to be checkpoints of one run, and is otherwise empty. The plan refers to
/// the inputs' tensors, and must not outlive the inputs.
Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
               std::shared_ptr<const Arithmetic> weights, AveragedSets sets = AveragedSets::all,
               const std::vector<size_t>& oldest_first = {});

}  // namespace ckavg
