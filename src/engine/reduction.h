// The engine's other way of working: it reads the sources of values as numbers, for a caller that
// measures them and writes nothing.
#pragma once

#include <functional>
#include <span>

#include "ckavg/options.h"
#include "model/layout.h"

namespace ckavg {

/// The same elements of each source, with a complex number as its two halves. They may be changed.
using Numbers = std::span<double>;
using Measure = std::function<void(size_t item, std::span<const Numbers> sources)>;

/// Reads all of `items` and verifies their checksums. An item may come in several chunks, in order
/// and on one thread. Different items come on different threads.
void reduce(std::span<const Elements> items, const Measure& measure, const RunOptions& options);

/// For small samples. Each item comes whole, in order and on this thread, and nothing is verified.
void reduce_samples(std::span<const Elements> items, const Measure& measure);

/// A value that only serves to have `tensors` read side by side.
ValuePtr side_by_side(std::vector<const Tensor*> tensors);

}  // namespace ckavg
