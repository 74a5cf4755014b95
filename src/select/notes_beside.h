// Reads the "notes" in which many trainers describe each checkpoint: small JSON or YAML files, such
// as "meta_500.json" beside "model_500.pt", or "state.json" within "step_500/".
#pragma once

#include <map>
#include <span>
#include <string>

#include "select/logged_scores.h"

namespace ckavg {

/// Returns the numbers in the members' notes, by key. Skips a file that cannot be parsed.
std::map<std::string, FoundScores> read_notes_beside(std::span<Member* const> members);

}  // namespace ckavg
