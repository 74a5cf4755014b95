#pragma once

#include <string>

#include "ckavg/search.h"

namespace ckavg::cli {

/// An SVG of each candidate's score, with the baseline and the winner marked.
std::string score_plot(const SearchResult& result, const SearchOptions& options);

}  // namespace ckavg::cli
