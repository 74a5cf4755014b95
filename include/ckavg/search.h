// Finds the average that scores best. docs/search.md describes the strategies.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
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
};

enum class Strategy { window, greedy };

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
};

struct SearchResult {
  std::vector<Trial> trials;  ///< The first is the single checkpoint that the rest are up against.
  size_t winner = 0;
  AverageResult average;

  /// The winner's weights before scaling, in the order of its inputs. Empty if they are uniform.
  std::vector<double> weights;
};

/// Scores candidates one at a time, and publishes the best as `output`. If no candidate gets a
/// score, it throws and there is no output.
SearchResult search(const std::vector<std::filesystem::path>& run,
                    const std::filesystem::path& output, const Scorer& scorer,
                    const SearchOptions& options);

}  // namespace ckavg
