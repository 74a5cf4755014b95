// Which sets of checkpoints a search tries. They know nothing of files.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

namespace ckavg {

/// Positions among the checkpoints, where 0 is the preferred one. The first is the donor.
using Subset = std::vector<size_t>;

/// Gives a merit, where higher is better, or nothing if scoring failed.
using Evaluate = std::function<std::optional<double>(const Subset&)>;

/// Both begin with checkpoint 0 alone, and call `evaluate` at most `budget` times.

/// The first 1, 2, 3... of `count`, in steps that grow by a quarter, and at last all of them.
void try_windows(size_t count, size_t budget, const Evaluate& evaluate);

/// Each alone. Then adds them best first, and keeps each that does not lower the merit.
void try_greedy_soup(size_t count, size_t budget, const Evaluate& evaluate);

}  // namespace ckavg
