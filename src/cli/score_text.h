// Finds the score in the output of a scorer, the user's command that evaluates a candidate.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/pattern.h"

namespace ckavg::cli {

/// Returns the lines that are not blank, without their colour codes. A progress bar's redraws count
/// as lines.
std::vector<std::string> lines_of(std::string_view text);

struct ScoreReading {
  std::optional<double> score;
  std::string doubt;  ///< Why another number may have been meant. Usually empty.

  /// Whether the doubt is so great that the search must stop.
  bool is_ambiguous = false;
};

/// Returns the last number of a line, with any reason to doubt that the number is the score.
ScoreReading read_last_number(std::string_view line);

/// Returns the number that the pattern's group captures in the last match in `lines`.
std::optional<double> read_last_match(const std::vector<std::string>& lines,
                                      const Pattern& pattern);

/// Returns the field `key` of the last JSON object or Python dict in `text`. Dots in `key` select
/// nested fields, as in "eval.loss".
std::optional<double> read_field(std::string_view text, const std::string& key);

}  // namespace ckavg::cli
