// Implements --rename and --align, which match the tensors of a base model with those of its
// fine-tune. The donor is the input whose names and structure the output keeps.
#pragma once

#include <string>
#include <vector>

#include "plan/matching.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Applies each rule in turn to the names of `input`.
void rename(Candidates& input, const std::vector<Rename>& rules, Diagnostics& found);

/// Renames each tensor of `other` to the name of the matching tensor in the donor, if any. Returns
/// false if the two inputs share too few tensors to be the same model.
bool align_names(const Candidates& donor, Candidates& other, Diagnostics& found);

struct Alignment {
  /// For each of the donor's items, the other input's entry, or null.
  std::vector<const Entry*> counterparts;
  /// For each of the other input's items, the donor's entry, or null.
  std::vector<const Entry*> in_donor;

  /// Whether some item was matched through a different name that the donor ties to the item.
  bool has_tied_counterparts = false;
};

/// Matches the items by name, and reports the tensors that only one of the two inputs has.
Alignment match_aligned(const Candidates& donor, const Candidates& other, Diagnostics& found);

}  // namespace ckavg
