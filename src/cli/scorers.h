#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckavg/search.h"
#include "cli/console.h"

namespace ckavg::cli {

/// Runs `command` on the candidate. The score is the group of the last match of `pattern` in either
/// stream or, with no pattern, the last number on the last line of its standard output.
Scorer command_scorer(const std::vector<std::string>& command, const std::string& pattern,
                      std::optional<double> timeout_seconds);

/// Prints {"candidate": path} as a line, and reads the score as a line from standard input. A line
/// that is not a number is the reason for a failure.
Scorer asking_scorer(Console& console);

}  // namespace ckavg::cli
