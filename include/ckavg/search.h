// Finds the average that scores best. docs/search.md describes the strategies.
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

struct Score {
  std::optional<double> value;  ///< Empty if the scorer failed.
  std::string failure;
};

/// Scores the checkpoint at a path that exists only for the length of the call.
using Scorer = std::function<Score(const std::filesystem::path&)>;

struct Trial {
  std::vector<std::filesystem::path> inputs;  ///< In the order of the sum.
  Score score;
  bool cached = false;
  std::optional<double>
      mix;  ///< For Strategy::mix: the a in (1 - a) A + a B. B is the first input.
};

enum class Strategy { window, greedy, mix };

struct SearchOptions {
  Direction direction = Direction::maximize;
  Strategy strategy = Strategy::window;
  std::optional<int64_t> max_evals;

  /// Where scores are kept between searches, and what tells this scorer's from another's. If either
  /// is empty, none are kept.
  std::filesystem::path scores_file;
  std::string scorer_name;

  /// Its selection limits the checkpoints to search among. The rest applies to every candidate.
  AverageOptions average;
  std::function<void(const Trial&)> on_trial;

  /// With more than 1, the scorer is called on that many other threads at once.
  int64_t jobs = 1;

  std::pair<double, double> range = {0, 1};  ///< Of the mix.
  bool keep_optimizer = false;               ///< In the candidates that are only scored.

  /// If set, no candidate is written. The bytes of its weights as safetensors are passed to this,
  /// piece by piece, in any order and on any one thread at a time. The scorer is then given an
  /// empty path.
  std::function<void(uint64_t offset, std::string_view bytes, uint64_t total)> take_candidate;
};

struct SearchResult {
  std::vector<Trial> trials;  ///< The first is the single checkpoint that the rest are up against.
  size_t winner = 0;
  AverageResult average;

  /// The winner's weights before scaling, in the order of its inputs. Empty if they are uniform.
  std::vector<double> weights;
};

/// Scores candidates, and publishes the best as `output`. If no candidate gets a
/// score, it throws and there is no output.
SearchResult search(const std::vector<std::filesystem::path>& run,
                    const std::filesystem::path& output, const Scorer& scorer,
                    const SearchOptions& options);

}  // namespace ckavg
