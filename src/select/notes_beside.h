// Many trainers describe each checkpoint in a small JSON or YAML file: "meta_500.json" beside
// "model_500.pt", or "state.json" within "step_500/".
#pragma once

#include <map>
#include <span>
#include <string>

#include "select/logged_scores.h"

namespace ckavg {

/// The numbers in those files, by their keys. A file that cannot be parsed has none.
std::map<std::string, FoundScores> read_notes_beside(std::span<Member* const> members);

}  // namespace ckavg
