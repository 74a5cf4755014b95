// Finding the score in what a scorer has printed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/pattern.h"

namespace ckavg::cli {

/// The lines that have text, without their colours. A progress bar's redraws count as lines.
std::vector<std::string> lines_of(std::string_view text);

struct Reading {
  std::optional<double> score;
  std::string doubt;  ///< Why another number may have been meant. Usually empty.

  /// The doubt is too great to go on.
  bool is_ambiguous = false;
};

/// The last number of a line.
Reading read_last_number(std::string_view line);

/// The group of the last match in any line.
std::optional<double> read_last_match(const std::vector<std::string>& lines,
                                      const Pattern& pattern);

/// A field of the last JSON object or Python dict in `text`. Dots lead into nested ones.
std::optional<double> read_field(std::string_view text, const std::string& key);

}  // namespace ckavg::cli
