// Compares the weights of checkpoints: exactly, or on a sample.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/reduction.h"
#include "model/checkpoint.h"
#include "store/fetch.h"

namespace ckavg {

/// Returns whether two entries have the same dtypes, shapes and bits. Stops reading at the first
/// difference.
bool same_contents(const Entry& a, const Entry& b);
bool same_contents(const Tensor& a, const Tensor& b);

/// Returns the byte ranges of the inputs' small integer and boolean tensors, such as batch norm's
/// counters, for fetching together. Planning compares such tensors one by one, which would
/// otherwise take a round trip to the server for each.
std::vector<Span> spans_of_small_integer_tensors(std::span<const CheckpointPtr> inputs);

/// How far one input's weights are from those of the other inputs.
struct InputDistance {
  /// |x - m| / |m|, where m is the mean of the others. Empty if there is nothing to measure.
  std::optional<double> distance;

  /// The input's weights are nearly orthogonal to the reference input's, as happens when the two
  /// start from different initialisations.
  bool is_unrelated = false;
  double cosine = 1;

  /// The input's weights are much larger than the other inputs', or lie far away although the other
  /// inputs are close together.
  bool has_diverged = false;
};

/// The same tensor in each input. All have the same shape.
using Counterparts = std::vector<const Tensor*>;

/// Returns a region of about 1,024 elements from the middle of the tensors, in the storage order of
/// the first tensor.
Region sample_of(const Counterparts& tensors);

double norm_of(Numbers block);

/// Returns whether `block` has more than two distinct values. A mask, or a matrix that starts as
/// zeros, does not, and looks alike in any model.
bool is_trained(Numbers block);

/// Measures each input on a fixed sample of at most a few hundred kilobytes. Whether an input is
/// related to the input at index `reference` is judged from matrices. A model without matrices is
/// judged from its vectors, but only if `is_one_run`: the inputs are meant to be checkpoints of one
/// run.
std::vector<InputDistance> measure_distances(std::span<const Counterparts> tensors,
                                             size_t input_count, size_t reference,
                                             bool is_one_run = false);

}  // namespace ckavg
