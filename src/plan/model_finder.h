#pragma once

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "plan/plan.h"
#include "plan/tensor_sets.h"

namespace ckavg {

/// Decides which set of weights is the model. Every input must have that set, and a weights-only
/// output holds only that set.
///
/// The evidence is, in order: --key, the format, the framework and the usual keys. If none of those
/// identifies the model, any set will do as long as the other sets are averaged too. Otherwise the
/// constructor throws, and asks for --key.
class ModelFinder {
 public:
  /// `options` must outlive the finder.
  ModelFinder(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
              const Classification& classes, const Recipe::Tensors& options, AveragedSets sets);

  /// Returns the model's weights in `input`.
  [[nodiscard]] Weights in(const Checkpoint& input) const;

  /// Returns whether the model is only the first of several equally likely sets.
  [[nodiscard]] bool is_one_of_several() const { return is_one_of_several_; }

  /// Returns whether some tensors under the model's key are excluded from the model, such as a loss
  /// beside a bare state dict.
  [[nodiscard]] bool leaves_out_strays() const { return !strays_.empty(); }

 private:
  const Recipe::Tensors& options_;
  std::vector<std::string> guessed_keys_;  // Empty if the model is evident.
  bool is_one_of_several_ = false;
  std::unordered_set<std::string> strays_;
};

}  // namespace ckavg
