// Compares the weights of checkpoints: exactly, or on a sample.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/reduction.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Whether two entries have the same dtypes, shapes and bits. It stops at the first difference.
bool same_contents(const Entry& a, const Entry& b);
bool same_contents(const Tensor& a, const Tensor& b);

/// How far one input's weights are from those of the other inputs.
struct InputDistance {
  /// |x - m| / |m|, where m is the mean of the others. Empty if there is nothing to measure.
  std::optional<double> distance;

  /// Its weights are nearly orthogonal to the reference's, as those of another initialisation are.
  bool is_unrelated = false;
  double cosine = 1;

  /// Its weights are much larger than the others', or far from them while they are close together.
  bool has_diverged = false;
};

/// One tensor as each input has it. All have one shape.
using Counterparts = std::vector<const Tensor*>;

/// The same 1,024 elements or so from the middle of each tensor, in the order that the first tensor
/// stores them.
Region sample_of(const Counterparts& tensors);

double norm_of(Numbers block);

/// False for a mask, or a matrix that starts as zeros: such a block has at most two values, and is
/// alike in any model.
bool is_trained(Numbers block);

/// Measures each input on a fixed sample of at most a few hundred kilobytes. Relatedness is
/// judged by matrices. Where there are none, it is judged by vectors if the inputs are meant to be
/// checkpoints of one run.
std::vector<InputDistance> measure_distances(std::span<const Counterparts> tensors,
                                             size_t input_count, size_t reference,
                                             bool is_one_run = false);

}  // namespace ckavg
