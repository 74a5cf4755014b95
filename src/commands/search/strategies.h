// The strategies that decide which candidates a search tries. They work on indexes, and touch no
// files.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace ckavg {

/// Indexes into the search's checkpoints, where 0 is the newest or best. The subset's first element
/// is the donor, which supplies everything that is not averaged.
using Subset = std::vector<size_t>;

struct Candidate {
  Subset subset;
  std::optional<double> mix;  ///< For two checkpoints: the weight of the first.

  bool operator==(const Candidate&) const = default;
};

/// A score, negated if necessary so that higher is better. Empty if scoring failed.
using Merit = std::optional<double>;

/// Returns the merit of each candidate. Candidates that are passed together may be scored in
/// parallel.
using Evaluate = std::function<std::vector<Merit>(const std::vector<Candidate>&)>;

// Each strategy evaluates at most `budget` candidates.

/// Tries the first 1, 2, 3... of `count` checkpoints, and finally all of them. Each window is
/// larger than the last by a quarter, or by at least 1.
void try_windows(size_t count, size_t budget, const Evaluate& evaluate);

/// Scores each checkpoint alone. Then adds the checkpoints to the average, best first, and keeps
/// each one that does not lower the merit.
void try_greedy_soup(size_t count, size_t budget, const Evaluate& evaluate);

/// Tries five mixes across `range`, and then mixes on both sides of the best so far, halving the
/// distance each time. Begins with checkpoint 0 alone (a mix of 1) or, if 1 is outside the range,
/// with the nearest mix.
void try_mixes(std::pair<double, double> range, size_t budget, const Evaluate& evaluate);

}  // namespace ckavg
