#pragma once

#include <functional>

#include "plan/matching.h"
#include "plan/tensor_filter.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Finds each input's counterpart for each weight of the donor (the input whose structure the
/// output keeps), and applies --include, --exclude, --rename and --align.
class Matcher {
 public:
  /// A callback that returns the set to match from one input.
  using FindSet = std::function<Weights(const Checkpoint&)>;

  Matcher(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe::Tensors& options);

  /// Matches a set other than the model. Throws unless every input has the same tensors.
  [[nodiscard]] MatchedSet match(const Weights& own, const FindSet& find,
                                 TensorFilter& filter) const;

  /// Matches the filter's model, after --rename. With --align, a tensor that some input lacks is
  /// left out.
  [[nodiscard]] MatchedSet match_model(const TensorFilter& filter, const FindSet& find,
                                       Diagnostics& found) const;

 private:
  [[nodiscard]] Candidates in_donors_names(const Weights& own, Candidates other,
                                           Diagnostics& found) const;
  void add_input(const Checkpoint& input, const Weights& weights,
                 const std::vector<const Entry*>& found, MatchedSet& set) const;
  void check_renames(const FindSet& find, Diagnostics& found) const;

  std::span<const CheckpointPtr> inputs_;
  const Checkpoint& donor_;
  size_t donor_index_;
  const Recipe::Tensors& options_;
};

}  // namespace ckavg
