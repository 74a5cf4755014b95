#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/mixing.h"
#include "plan/plan.h"

namespace ckavg {

/// Gives each tensor its weights and densities, from the options or from a mergekit file.
class Mixer {
 public:
  /// `usual` has the weights that apply where no --weights-for does. Throws if the method or a rule
  /// does not suit the number of inputs. `recipe` must outlive the mixer.
  Mixer(const Recipe& recipe, Mixing usual);

  /// Tells the mixer how many layers the model has, for settings that vary with depth.
  void count_layers(const Weights& model);

  /// `names` are those of one tensor, which has several if it is tied.
  Mixing mixing_of(const std::vector<std::string>& names);

  /// Sets the plan's `mixes`, and warns of each --weights-for that has matched no tensor.
  void finish(Plan& plan) &&;

 private:
  [[nodiscard]] double depth_of(const std::string& name) const;

  const Recipe& recipe_;
  Mixing usual_;
  std::vector<bool> has_matched_;               // For each --weights-for.
  std::map<std::string, int64_t> last_layers_;  // By the text before the layer's number.
  std::vector<TensorMix> mixes_;
};

/// Applies --method slerp and --weights-for to a plan of plain sums. `weights` are those of the
/// sums that are to change, and `mixer` has the same ones as its usual weights.
void apply_mixings(std::span<const CheckpointPtr> inputs, const Recipe& recipe,
                   const Arithmetic& weights, Mixer mixer, Plan& plan);

}  // namespace ckavg
