// Reads tensors as numbers, for callers that measure the inputs and write nothing.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ckavg/options.h"
#include "model/tensor.h"

namespace ckavg {

/// The same box of several tensors, each packed in the given order.
struct Region {
  std::vector<const Tensor*> tensors;
  Box box;
  AxisOrder order;

  /// All of the tensors, which have one shape, in row-major order.
  static Region whole(std::vector<const Tensor*> tensors);
};

/// One tensor's elements, with a complex number as its two halves. The callee may change them.
using Numbers = std::span<double>;

/// Is given the index of a region, and the same elements of each of its tensors.
using Measure = std::function<void(size_t region, std::span<const Numbers> tensors)>;

/// Reads all of `regions` and verifies their checksums. A region may come in several chunks, in
/// order and on one thread. Different regions come on different threads.
void reduce(std::span<const Region> regions, const Measure& measure, const RunOptions& options);

/// For small samples. Each region comes whole, in order and on this thread, and is not verified.
void reduce_samples(std::span<const Region> regions, const Measure& measure);

}  // namespace ckavg
