#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string_view>

#include "engine/factor_cache.h"
#include "engine/findings.h"
#include "engine/floating_sum.h"
#include "model/value.h"

namespace ckavg {

/// Computes output tensors whose operation is a LowRank or a Merge (see model/value.h), one chunk
/// at a time. A chunk is a rectangular part of a tensor. All the work is in float32 and in
/// row-major order, and `compute` rounds the result to the output's dtype as its last step.
/// Each thread has its own Merger.
class Merger {
 public:
  /// A callback that returns the bytes of an operand that is a Copy, a Sum or a Join.
  using Evaluate = std::function<std::string_view(const Elements&)>;

  Merger(const Kernels& kernels, FactorCache& factors, TensorReader& reader, Findings& findings,
         Evaluate evaluate)
      : kernels_(kernels.merge),
        adder_(kernels),
        factors_(factors),
        reader_(reader),
        findings_(findings),
        evaluate_(std::move(evaluate)) {}

  /// Returns the bytes of `chunk`, which stay valid until `compute` is called again. Some methods
  /// need a statistic of the whole tensor, such as its norm, so `measure_values` must run first.
  std::string_view compute(const Elements& chunk);

  // The steps of `compute`, which are public because the pass that computes whole-tensor statistics
  // (measuring.h) uses them too. `out` has room for the elements of `box`.

  /// Writes the elements of any floating value to `out`. If `less` is not null, subtracts `less`
  /// element by element.
  void fill(const ValuePtr& value, const Box& box, std::span<float> out,
            const float* less = nullptr);

  /// Writes the base plus the updates to `out`, without DoRA's scaling.
  void fill_updated(const LowRank& low_rank, const Box& box, std::span<float> out);

  /// Writes input `i` minus `base` to `out`. `base` holds the base's elements in the same box.
  void fill_change(const Merge& merge, size_t i, const Box& box, std::span<const float> base,
                   std::span<float> out);

  /// Zeroes the elements of input `i`'s change that TIES or DARE drops, and multiplies the others
  /// by `factor`. Does nothing if the input's density is 1.
  void sparsify(const Value& value, size_t i, const Box& box, float factor,
                std::span<float> change) const;

 private:
  class Scratch;

  void fill_computed(const Value& value, const Box& box, std::span<float> out);
  void fill_weighted(const Merge& merge, const Box& box, std::span<float> out);
  void fill_merged(const Value& value, const Box& box, std::span<float> out);
  void add_updates(const LowRank& low_rank, uint64_t expert, const Box& box, std::span<float> out);
  void add(std::span<float> total, std::span<const float> term, double factor, bool is_first);
  void repair(const Elements& chunk, std::span<float> numbers);

  const MergeKernels& kernels_;
  FloatingSum<float> adder_;
  FactorCache& factors_;
  TensorReader& reader_;
  Findings& findings_;
  Evaluate evaluate_;

  std::deque<Buffer> scratch_;  // A stack, since operands may be merges themselves.
  size_t scratch_in_use_ = 0;
  Buffer out_;
};

/// Calls `visit(slice, part)` for each stretch of `numbers` that lies in one slice. `numbers` are
/// the elements of `box`. The element with row-major index i belongs to slice
/// `i / length % slices`. For example, to make each column of a matrix a slice, pass 1 as `length`
/// and the number of columns as `slices`.
template <typename Visit>
void for_each_slice(const Shape& shape, const Box& box, uint64_t length, uint64_t slices,
                    std::span<float> numbers, const Visit& visit) {
  for (auto [start, count] : runs_of_box(shape, box)) {
    uint64_t slice = start / length % slices;
    for (uint64_t room = length - (start % length); count > 0; room = length) {
      const uint64_t size = std::min(count, room);
      visit(slice, numbers.first(size));
      numbers = numbers.subspan(size);
      count -= size;
      if (++slice == slices) slice = 0;
    }
  }
}

/// Returns the `length` to pass to `for_each_slice` for DoRA's magnitudes.
uint64_t slice_length(const LowRank& low_rank);

}  // namespace ckavg
