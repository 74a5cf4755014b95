#pragma once

#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// Returns `tensors` with the tied names that transformers leaves out when it saves a model, such
/// as "lm_head.weight". `from_pretrained` restores such names, but `load_state_dict` demands them.
/// `source` is the checkpoint that has the model's config.
std::vector<NamedValue> with_omitted_names(std::vector<NamedValue> tensors,
                                           const Checkpoint& source);

}  // namespace ckavg
