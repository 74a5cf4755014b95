#pragma once

#include "merge/whole_tensors.h"

namespace ckavg::merging {

struct AppliedAdapter {
  Variant variant;
  Json config;
};

/// The model that an adapter makes of `start`, which is a variant of the base and is usually empty.
/// Every tensor of the adapter is used exactly once, or else this throws an error that names the
/// tensor.
///
/// The steps are those of the model in training: saved modules and embeddings replace the base's,
/// trained tokens replace rows, and then each update is added.
AppliedAdapter apply_adapter(const Source& source, BaseModel& base, Variant start);

}  // namespace ckavg::merging
