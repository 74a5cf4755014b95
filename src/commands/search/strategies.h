// Which candidates a search tries. They know nothing of files.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace ckavg {

/// Positions among the checkpoints, where 0 is the preferred one. The first is the donor.
using Subset = std::vector<size_t>;

struct Candidate {
  Subset subset;
  std::optional<double> mix;  ///< For two checkpoints: the weight of the first.

  bool operator==(const Candidate&) const = default;
};

/// Higher is better. Empty if scoring failed.
using Merit = std::optional<double>;

/// Gives a merit for each. Candidates that are passed together can be worked on side by side.
using Evaluate = std::function<std::vector<Merit>(const std::vector<Candidate>&)>;

// Each of these evaluates at most `budget` candidates.

/// The first 1, 2, 3... of `count`, in steps that grow by a quarter, and at last all of them.
void try_windows(size_t count, size_t budget, const Evaluate& evaluate);

/// Each alone. Then adds them best first, and keeps each that does not lower the merit.
void try_greedy_soup(size_t count, size_t budget, const Evaluate& evaluate);

/// Five mixes across the range, and then ever nearer ones on both sides of the best so far. It
/// begins with checkpoint 0 alone or, if that is outside the range, with the mix nearest to it.
void try_mixes(std::pair<double, double> range, size_t budget, const Evaluate& evaluate);

}  // namespace ckavg
