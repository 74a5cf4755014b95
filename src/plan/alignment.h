// Matching the tensors of a base model with those of its fine-tune: --rename and --align.
#pragma once

#include <string>
#include <vector>

#include "model/layout.h"
#include "plan/matching.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Applies each rule in turn.
void rename(Candidates& input, const std::vector<Rename>& rules, Diagnostics& found);

/// Gives each of `other`'s tensors the name that it has in the donor, if it has one there. False if
/// too few of them do for the two to be one model.
bool align_names(const Candidates& donor, Candidates& other, Diagnostics& found);

/// `look_up`, which also says what only one of the two has.
std::vector<const Entry*> match_aligned(const Candidates& donor, const Candidates& other,
                                        Diagnostics& found);

/// Whether the tensors differ in no more than the size of a vocabulary.
bool differ_in_vocabulary(const std::string& name, const Shape& a, const Shape& b);

/// For a `mean` whose sources differ so: it is of the rows that all have, and the rest are `own`'s.
ValuePtr join_vocabularies(const ValuePtr& mean, const Tensor& own, Diagnostics& found);

}  // namespace ckavg
