// Parses the names of a run's checkpoints together, since one name alone is ambiguous. Whether the
// 50 of "net_50_3.pt" is a step, a fold or a depth shows only in how it varies across the names.
#pragma once

#include <string>
#include <vector>

#include "frameworks/profile.h"

namespace ckavg {

/// Returns one Name for each of `texts`, parsed from words and numbers alone, with no framework's
/// rules.
std::vector<Name> read_names(const std::vector<std::string>& texts);

/// Parses again each of `texts` that matches one of the profile's rules, and replaces the
/// corresponding element of `names`.
void apply_rules(const Profile& profile, const std::vector<std::string>& texts,
                 std::vector<Name>& names);

/// Parses a single name, with the profile's rules.
Name read_name(const std::string& text, const Profile& profile);

}  // namespace ckavg
