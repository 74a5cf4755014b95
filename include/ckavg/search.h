// Tries several averages of a run's checkpoints, called candidates, and writes the one that scores
// best under the caller's scorer. docs/search.md describes the strategies.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckavg/average.h"

namespace ckavg {

/// What a Scorer returns.
struct Score {
  std::optional<double> value;  ///< Empty if the scorer failed.
  std::string failure;          ///< Why the scorer failed, if `value` is empty.
};

/// A callback that evaluates the candidate checkpoint at a path. The path exists only during the
/// call.
using Scorer = std::function<Score(const std::filesystem::path&)>;

/// One candidate that was tried, and its score.
struct Trial {
  /// The candidate's checkpoints, in the order in which they were summed.
  std::vector<std::filesystem::path> inputs;

  Score score;
  bool cached = false;  ///< Whether the score came from `SearchOptions::scores_file`.

  /// For Strategy::mix: the a in (1 - a) A + a B, where A and B are the two checkpoints in the
  /// order that the caller named them. B is `inputs[0]`.
  std::optional<double> mix;
};

/// Which candidates a search tries.
enum class Strategy {
  window,  ///< The newest (or best) 1, 2, 3... checkpoints, in growing windows.
  greedy,  ///< Adds checkpoints best first, and keeps each that does not worsen the score.
  mix,     ///< Interpolations between exactly two checkpoints.
};

struct SearchOptions {
  Direction direction = Direction::maximize;  ///< Whether higher or lower scores are better.
  Strategy strategy = Strategy::window;

  /// The most candidates to try. The default is 13 for `mix`, and otherwise no limit.
  std::optional<int64_t> max_evals;

  /// The file that caches scores between searches, and the name under which this scorer's scores
  /// are cached. If either is empty, nothing is cached.
  std::filesystem::path scores_file;
  std::string scorer_name;

  /// `average.selection` limits the checkpoints to search among. The other fields apply to every
  /// candidate.
  AverageOptions average;
  std::function<void(const Trial&)> on_trial;  ///< Called with each trial, in order.

  /// How many candidates to score at once. With more than 1, the scorer is called concurrently, on
  /// threads other than the caller's.
  int64_t jobs = 1;

  /// For Strategy::mix: the lowest and highest `Trial::mix` to try.
  std::pair<double, double> range = {0, 1};

  /// Keep the optimizer's state in the candidates that the scorer receives. Does not affect the
  /// final output.
  bool keep_optimizer = false;

  /// If set, no candidate is written to the disk. Instead this callback receives the candidate's
  /// weights as a safetensors file of `total` bytes, in pieces. The pieces come in any order and on
  /// any thread, but one at a time. The scorer is then called with an empty path.
  std::function<void(uint64_t offset, std::string_view bytes, uint64_t total)> take_candidate;

  /// The most bytes of remote inputs to keep in $TMPDIR, so that each is downloaded only once. The
  /// default is half of the free space there, and 0 keeps nothing.
  std::optional<uint64_t> cache;
};

struct SearchResult {
  /// The first trial is the baseline: a single checkpoint, against which the other candidates are
  /// compared.
  std::vector<Trial> trials;

  size_t winner = 0;      ///< The index in `trials` of the candidate that was written.
  AverageResult average;  ///< The result of writing the winner.

  /// The weights of the winner's inputs, in their order, before scaling to sum to 1. Empty for a
  /// plain mean.
  std::vector<double> weights;
};

/// Scores candidates, and writes the best to `output`. `run` is a run's folder, or a list of
/// checkpoints, oldest first. Throws an Error, and writes no output, if no candidate gets a score.
SearchResult search(const std::vector<std::filesystem::path>& run,
                    const std::filesystem::path& output, const Scorer& scorer,
                    const SearchOptions& options);

}  // namespace ckavg
