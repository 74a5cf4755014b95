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

/// Computes one chunk of a LowRank or of a Merge at a time. All the work is in float32 and in
/// row-major order, and only `compute` rounds. Each thread has its own Merger.
class Merger {
 public:
  /// Gives the bytes of an operand that is a Copy, a Sum or a Join.
  using Evaluate = std::function<std::string_view(const Elements&)>;

  Merger(const Kernels& kernels, FactorCache& factors, TensorReader& reader, Findings& findings,
         Evaluate evaluate)
      : kernels_(kernels.merge),
        adder_(kernels),
        factors_(factors),
        reader_(reader),
        findings_(findings),
        evaluate_(std::move(evaluate)) {}

  /// The bytes of `chunk`, valid until the next call. Its value must have been measured.
  std::string_view compute(const Elements& chunk);

  // The steps of `compute`, which measuring needs too. `out` has room for the elements of `box`.

  /// The elements of any floating value, each minus its counterpart in `less` if that is not null.
  void fill(const ValuePtr& value, const Box& box, std::span<float> out,
            const float* less = nullptr);

  /// The base plus the updates, before DoRA's scaling.
  void fill_updated(const LowRank& low_rank, const Box& box, std::span<float> out);

  /// Input `i` minus `base`, which has the base's elements in the same box.
  void fill_change(const Merge& merge, size_t i, const Box& box, std::span<const float> base,
                   std::span<float> out);

  /// Drops from input `i`'s change what TIES or DARE does not keep, and multiplies the rest.
  void thin_out(const Value& value, size_t i, const Box& box, float factor,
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
/// the elements of `box`. A slice has `length` elements in a row, and the slices count up to
/// `slices` and then start again. So for a matrix's columns, `length` is 1 and `slices` is their
/// number.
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

/// The `length` for `for_each_slice` under DoRA.
uint64_t slice_length(const LowRank& low_rank);

}  // namespace ckavg
