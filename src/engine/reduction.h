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

  /// Returns the region that covers the whole of `tensors`, in row-major order. The tensors must
  /// have the same shape.
  static Region whole(std::vector<const Tensor*> tensors);
};

/// One tensor's elements. A complex element appears as its real and imaginary parts. The callback
/// may modify the numbers.
using Numbers = std::span<double>;

/// A callback that receives the index of a region, and the same elements of each tensor in the
/// region.
using Measure = std::function<void(size_t region, std::span<const Numbers> tensors)>;

/// Passes all of `regions` to `measure`, and verifies their checksums. A region may arrive in
/// several chunks, in order and on one thread. Different regions may arrive concurrently.
void reduce(std::span<const Region> regions, const Measure& measure, const RunOptions& options);

/// Like `reduce`, for small samples. Each region arrives whole, in order and on the calling thread.
/// Checksums are not verified.
void reduce_samples(std::span<const Region> regions, const Measure& measure);

}  // namespace ckavg
