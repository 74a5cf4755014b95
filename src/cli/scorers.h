#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckavg/search.h"
#include "cli/console.h"

namespace ckavg::cli {

struct ScoringCommand {
  std::vector<std::string> words;  ///< With "{}" for the candidate, and perhaps "{slot}".
  std::string pattern;             ///< --score-regex
  std::string key;                 ///< --score-key
  std::optional<double> timeout_seconds;

  /// Is told why a last line may have been misread. Calls come one at a time.
  std::function<void(const std::string&)> on_doubt;
};

/// Runs the command on the candidate, and says now and then that it is still at work. Several
/// threads may call it, and each then has another slot. A last line that is ambiguous is an Error.
Scorer command_scorer(const ScoringCommand& command, Console& console);

/// Prints {"candidate": path} as a line, and reads the score as a line from standard input. A line
/// that is not a number is the reason for a failure.
Scorer asking_scorer(Console& console);

}  // namespace ckavg::cli
