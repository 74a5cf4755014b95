// Applies a `Selection` (--last, --best, --until and the like) to a run, and returns the
// checkpoints to average.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ckavg/average.h"
#include "select/run.h"

namespace ckavg {

/// The inputs of one average, in the order of the sum.
struct Choice {
  struct Input {
    std::filesystem::path path;
    size_t rank;                  ///< By age: 0 for the oldest.
    std::optional<int64_t> step;  ///< If empty, the step is read from the checkpoint.
    size_t run = 0;               ///< The index of the input's run, with --per-run.

    /// The step of the preceding checkpoint in the run, if any, whether or not it was chosen.
    std::optional<int64_t> step_before;

    std::filesystem::path tree;       ///< As in Member.
    std::optional<InputScore> score;  ///< Set if the choice went by a metric.
  };
  std::vector<Input> inputs;
  Diagnostics diagnostics;

  /// True if the user listed the inputs, and no selection has examined them.
  bool is_listed = false;

  /// Warnings that apply only if the inputs are weighted by age.
  Diagnostics doubts;

  /// The folder that the inputs were chosen from. Empty if the candidates were listed.
  std::filesystem::path run;

  /// True if the inputs are from several runs, so that their file names may not be unique.
  bool is_per_run = false;

  /// Returns `paths` in the given order, with the first counted as the oldest.
  static Choice listed(const std::vector<std::filesystem::path>& paths);

  /// Like `listed`, but reversed. The last path thus becomes the donor, the input that supplies
  /// everything that is not averaged.
  static Choice newest_first(const std::vector<std::filesystem::path>& paths);
};

/// Whether any option is set that chooses from a run.
bool selects(const Selection& selection);

/// Throws if the options contradict themselves.
void check_selection(const Selection& selection);

/// Applies `selection` to `inputs`. The result is ordered newest first or, for `best`, best first.
/// If no option selects, the inputs are returned as listed. `fallback` is the metric's direction if
/// nothing else determines it.
Choice choose(const std::vector<std::filesystem::path>& inputs, const Selection& selection,
              std::optional<Direction> fallback = {});
/// Applies `selection` to each of `runs` separately. The result has every run's first choice, then
/// every run's second choice, and so on.
Choice choose_per_run(const std::vector<std::filesystem::path>& runs, const Selection& selection,
                      std::optional<Direction> fallback = {});

/// Like `choose`, for a run that has already been scanned.
Choice choose_from(const Run& run, const Selection& selection, CheckpointCache& cache,
                   std::optional<Direction> fallback = {});

}  // namespace ckavg
