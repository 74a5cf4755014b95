#pragma once

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "plan/plan.h"
#include "plan/tensor_sets.h"

namespace ckavg {

/// Settles which set of weights is the model: the one that every input must have, and that an
/// output of the weights alone holds.
///
/// --key comes first, and then the format, the framework and the usual keys. If none of those
/// tells, any set will do as long as the others are averaged too. Otherwise the constructor throws,
/// and asks for --key.
class ModelFinder {
 public:
  /// `options` must outlive the finder.
  ModelFinder(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
              const Classification& classes, const Recipe::Tensors& options, AveragedSets sets);

  [[nodiscard]] Weights in(const Checkpoint& input) const;

  /// Whether the model is only the first of several equally likely sets.
  [[nodiscard]] bool is_one_of_several() const { return is_one_of_several_; }

  /// Whether some tensors under the model's key are not taken for the model's.
  [[nodiscard]] bool leaves_out_strays() const { return !strays_.empty(); }

 private:
  const Recipe::Tensors& options_;
  std::vector<std::string> guessed_keys_;  // Empty if the model is evident.
  bool is_one_of_several_ = false;
  std::unordered_set<std::string> strays_;
};

}  // namespace ckavg
