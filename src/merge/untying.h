// Gives an output its own head, if the inputs change a tied head and its embedding differently.
#pragma once

#include <string>

#include "merge/base_model.h"

namespace ckavg::merging {

/// Returns whether the merged model predicts tokens, and so needs a head even if no input names
/// one. `base` is the base's config, and `task` is the config of an input.
bool has_token_head(const Json& base, const Json& task);

/// Returns the name under which to write a head that the base ties to its embedding. Throws if the
/// model's loader would not take an untied head, and warns if the name is a guess.
std::string name_for_untied_head(const BaseModel& base, const Tie& tie, Diagnostics& found);

}  // namespace ckavg::merging
