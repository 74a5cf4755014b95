#pragma once

#include <string>

#include "ckavg/search.h"
#include "cli/trial_names.h"

namespace ckavg::cli {

/// Returns an SVG plot of each candidate's score, with the baseline and the winner marked.
std::string score_plot(const SearchResult& result, const SearchOptions& options,
                       const TrialNames& names);

}  // namespace ckavg::cli
