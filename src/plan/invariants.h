// Some tensors have a property in every input that their mean would lose:
//
//   a mask of zeros and ones              would hold fractions
//   a unit vector, as of spectral norm    would shrink, and so scale its layer up
//   a random generator's state            would be no valid state
//
// Such a tensor keeps one input's values. Two other cases only get a warning: a mean fills in
// weights that were pruned, and the mean of a pointer that goes round a queue points nowhere.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/diagnostics.h"
#include "plan/matching.h"
#include "recipe/recipe.h"

namespace ckavg {

/// Finds the tensors that a mean would break, from samples of their values.
class Invariants {
 public:
  /// `oldest_first` lists the inputs' indexes, oldest first, if the inputs are checkpoints of one
  /// run, and is otherwise empty. `recipe` must outlive the object.
  Invariants(size_t donor, std::vector<size_t> oldest_first, const Recipe& recipe);

  /// Fills in `set.kept`. Reads a sample of each kind of tensor, and the whole of any tensor that
  /// may be a mask.
  void examine(MatchedSet& set, bool averages_integers);

  /// Returns notes on which tensors are kept and why, and the warnings.
  [[nodiscard]] Diagnostics diagnostics() const;

 private:
  struct Suspects;

  [[nodiscard]] Suspects find_suspects(const MatchedSet& set) const;
  void keep(MatchedSet& set, size_t item, std::string_view what);
  void keep_masks(MatchedSet& set, const std::vector<size_t>& items);
  void keep_unit_vectors(MatchedSet& set, const std::vector<size_t>& items);
  void check_pruned(const MatchedSet& set, const std::vector<size_t>& items);
  void check_pointers(const MatchedSet& set, const std::vector<size_t>& items);

  size_t donor_;
  std::vector<size_t> oldest_first_;
  const Recipe& recipe_;
  // Tensor names, by the reason to keep.
  std::map<std::string_view, std::vector<std::string>> kept_;
  std::vector<std::string> filled_in_;
  std::vector<std::string> pointers_;
};

}  // namespace ckavg
