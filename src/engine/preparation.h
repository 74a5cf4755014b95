// What the engine finds out about a layout's inputs before it reads their weights.
#pragma once

#include "model/layout.h"

namespace ckavg {

/// Opens the data files that were left closed until it was known that this layout needs them.
void complete(Layout& layout);

/// Whether a source stores the elements with another axis outermost, as a transposed tensor does.
/// Each chunk then takes a little from all over that source.
bool has_transposed_source(const Elements& elements);

}  // namespace ckavg
