// The pass between laying out and writing. SLERP, Model Stock, TIES, DARE and DoRA need a statistic
// of a whole tensor, such as a norm or a threshold, before any element can be written.
//
// Each tensor is measured on one thread, in chunks of a fixed size and in order, so the statistics
// do not depend on the number of threads, on the engine's chunk size or on --part.
#pragma once

#include <span>

#include "ckavg/options.h"
#include "model/layout.h"

namespace ckavg {

/// Fills in the Measurement of every value that `files` need, and of no other.
void measure_values(std::span<const OutputFile* const> files, const RunOptions& options);

/// Returns whether two floating values have the same shape and, in float32, the same elements.
/// Stops reading at the first difference.
bool same_elements(const ValuePtr& a, const ValuePtr& b);

}  // namespace ckavg
