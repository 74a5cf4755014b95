// The step between laying out and writing. SLERP, Model Stock, TIES, DARE and DoRA need a figure of
// a whole tensor, such as a norm or a threshold, before any element of it can be written.
//
// Each tensor is measured on one thread, in chunks of a fixed size and in order, so the figures do
// not depend on the threads, on the pacing or on the parts.
#pragma once

#include "ckavg/options.h"
#include "model/layout.h"

namespace ckavg {

/// Fills in the Measurement of every value that the layout's files need, and of no other.
void measure_values(const Layout& layout, const RunOptions& options);

/// Whether two floating values have the same shape and, in float32, the same elements. It stops at
/// the first difference.
bool same_elements(const ValuePtr& a, const ValuePtr& b);

}  // namespace ckavg
