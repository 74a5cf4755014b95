#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/mixing.h"
#include "plan/plan.h"

namespace ckavg {

/// Chooses the merge weights and densities for each tensor, from the options or from a mergekit
/// file.
class Mixer {
 public:
  /// `usual` has the weights that apply to the tensors that no --weights-for matches. Throws if the
  /// method or a rule does not suit the number of inputs. `recipe` must outlive the mixer.
  Mixer(const Recipe& recipe, Mixing usual);

  /// Tells the mixer how many layers the model has, for settings that vary with depth.
  void count_layers(const Weights& model);

  /// Returns the settings for one tensor. `names` are all of that tensor's names: a tied tensor has
  /// several.
  Mixing mixing_of(const std::vector<std::string>& names);

  /// Sets the plan's `mixes`, and warns of each --weights-for that has matched no tensor.
  void finish(Plan& plan) &&;

 private:
  [[nodiscard]] double depth_of(const std::string& name) const;

  const Recipe& recipe_;
  Mixing usual_;
  std::vector<bool> has_matched_;  // Whether each --weights-for has matched.
  // The highest layer number, by the prefix before the number.
  std::map<std::string, int64_t> last_layers_;
  std::vector<TensorMix> mixes_;
};

/// Applies --method slerp and --weights-for to a plan of plain sums. Only the sums that point to
/// the object `weights` are changed. `mixer` must have the same weights as its `usual` weights.
void apply_mixings(std::span<const CheckpointPtr> inputs, const Recipe& recipe,
                   const Arithmetic& weights, Mixer mixer, Plan& plan);

}  // namespace ckavg
