// Matching the tensors of a base model with those of its fine-tune: --rename and --align.
#pragma once

#include <string>
#include <vector>

#include "plan/matching.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Applies each rule in turn to the names of `input`.
void rename(Candidates& input, const std::vector<Rename>& rules, Diagnostics& found);

/// Gives each of `other`'s tensors the name that it has in the donor, if it has one there. Returns
/// false if the two share too few tensors to be one model.
bool align_names(const Candidates& donor, Candidates& other, Diagnostics& found);

struct Alignment {
  std::vector<const Entry*> counterparts;  ///< For each of the donor's items, or null.
  std::vector<const Entry*> in_donor;      ///< For each of the other input's items, or null.

  /// Some counterpart has another name, because the donor's two names are tied.
  bool has_tied_counterparts = false;
};

/// Matches the items by name, and reports the tensors that only one of the two inputs has.
Alignment match_aligned(const Candidates& donor, const Candidates& other, Diagnostics& found);

}  // namespace ckavg
