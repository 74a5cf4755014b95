// The two ways in which `ckavg search` gets a candidate's score: from a command, or from standard
// input.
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

  /// Called with the reason why the command's last line may have been misread. Calls are never
  /// concurrent.
  std::function<void(const std::string&)> on_doubt;
};

/// Returns a scorer that runs the command on a candidate, and prints a note now and then while the
/// command runs. Several threads may call the scorer, and concurrent calls get different numbers
/// for "{slot}". The scorer throws an Error if the command's last line is ambiguous.
Scorer command_scorer(const ScoringCommand& command, Console& console);

/// Returns a scorer that prints {"candidate": path} as a line, and reads the score as a line from
/// standard input. A line that is not a number is the reason for a failure.
Scorer asking_scorer(Console& console);

}  // namespace ckavg::cli
