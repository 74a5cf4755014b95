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
    std::optional<int64_t> step;  ///< Empty to take it from the checkpoint.
    size_t run = 0;  ///< Which of the runs it is from, if the selection is within each.

    /// The step of the checkpoint before it in its run, chosen or not, if there is one.
    std::optional<int64_t> step_before;

    std::filesystem::path tree;       ///< As in Member.
    std::optional<InputScore> score;  ///< Set if the choice went by a metric.
  };
  std::vector<Input> inputs;
  Diagnostics diagnostics;

  /// The user named the inputs, and no selection has looked into them.
  bool is_listed = false;

  /// Warnings that hold only if the inputs are weighed by their age.
  Diagnostics doubts;

  /// The folder that it was chosen from. Empty if the candidates were listed.
  std::filesystem::path run;

  /// It is from several runs, so the checkpoints' own names may not tell them apart.
  bool is_per_run = false;

  /// The paths as they are, the first counting as the oldest.
  static Choice listed(const std::vector<std::filesystem::path>& paths);

  /// The same, but summed from the last, which thereby is the donor.
  static Choice newest_first(const std::vector<std::filesystem::path>& paths);
};

/// Whether any option is set that chooses from a run.
bool selects(const Selection& selection);

/// Throws if the options contradict themselves.
void check_selection(const Selection& selection);

/// A selection comes newest first or, for `best`, best first. `fallback` is the direction of a
/// metric for which nothing else gives one.
Choice choose(const std::vector<std::filesystem::path>& inputs, const Selection& selection,
              std::optional<Direction> fallback = {});
/// The selection within each of `runs`. Their first choices come first, and then their second.
Choice choose_per_run(const std::vector<std::filesystem::path>& runs, const Selection& selection,
                      std::optional<Direction> fallback = {});

Choice choose_from(const Run& run, const Selection& selection, CheckpointCache& cache,
                   std::optional<Direction> fallback = {});

}  // namespace ckavg
