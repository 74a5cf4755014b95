#pragma once

#include "merge/whole_tensors.h"

namespace ckavg::merging {

struct AppliedAdapter {
  Variant variant;
  Json config;
  Diagnostics diagnostics;
};

/// Returns the model that results from applying an adapter to `start`. `start` holds the tensors
/// that already differ from the base, and is usually empty. Every tensor of the adapter is used
/// exactly once, or else the function throws an error that names the tensor.
///
/// The steps follow the order that the model uses in training: saved modules and embeddings replace
/// the base's, trained tokens replace rows, and then each update is added.
AppliedAdapter apply_adapter(const Source& source, BaseModel& base, Variant start);

}  // namespace ckavg::merging
