// Reads the names of a run together, since one name alone says little. Whether the 50 of
// "net_50_3.pt" is a step, a fold or a depth shows only in how it varies among the others.
#pragma once

#include <string>
#include <vector>

#include "frameworks/profile.h"

namespace ckavg {

/// By their words and numbers alone. One for each of `texts`.
std::vector<Name> read_names(const std::vector<std::string>& texts);

/// Reads again those of `names` that one of the profile's rules claims.
void apply_rules(const Profile& profile, const std::vector<std::string>& texts,
                 std::vector<Name>& names);

/// One name on its own.
Name read_name(const std::string& text, const Profile& profile);

}  // namespace ckavg
