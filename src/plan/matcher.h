#pragma once

#include <functional>

#include "plan/matching.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Finds the counterparts of the donor's weights in all the inputs, as the options have it.
class Matcher {
 public:
  using FindSet = std::function<Weights(const Checkpoint&)>;

  Matcher(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe::Tensors& options);

  /// Throws unless every input has the same names.
  [[nodiscard]] MatchedSet match(const Weights& own, const FindSet& find) const;

  /// The same after --rename. With --align, it leaves out what some input lacks.
  [[nodiscard]] MatchedSet match_model(const Weights& own, const FindSet& find,
                                       Diagnostics& found) const;

 private:
  [[nodiscard]] Candidates filtered(Candidates input) const;
  [[nodiscard]] Candidates in_donors_names(const Weights& own, Candidates other,
                                           Diagnostics& found) const;
  void check_renames(const FindSet& find, Diagnostics& found) const;

  std::span<const CheckpointPtr> inputs_;
  const Checkpoint& donor_;
  size_t donor_index_;
  const Recipe::Tensors& options_;
};

}  // namespace ckavg
