// What `ckavg diff` computes: how far the weights of checkpoint B are from those of checkpoint A.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "engine/wide_sum.h"

namespace ckavg {

/// The distance between corresponding elements of A and B, over one tensor or several.
struct Distance {
  WideNorm of_difference;  ///< The norm of B - A.
  WideNorm of_a;           ///< The norm of A.
  double largest = 0;      ///< The largest absolute difference of two elements.

  /// How many elements differ and are NaN or infinite on either side. Those elements are left out
  /// of the other figures.
  uint64_t not_finite = 0;

  /// Returns |B - A| / |A| in the Euclidean norm, which is infinite if only A is zero.
  [[nodiscard]] double relative() const { return of_difference.over(of_a); }
  void add(const Distance& other);
};

struct Difference {
  struct Item {
    std::string name;
    Distance distance;
  };
  Distance overall;           ///< Over the floating-point tensors. Tied tensors count once.
  std::vector<Item> tensors;  ///< The most changed first.

  /// The names of tensors that have no distance. A tensor is incomparable if its two versions
  /// differ and cannot be subtracted, as when the shapes differ or the tensor is sparse or
  /// quantised.
  std::vector<std::string> only_in_a;
  std::vector<std::string> only_in_b;
  std::vector<std::string> incomparable;
};

/// Compares the weights of two checkpoints in any formats, reading a slice at a time. `keys` says
/// where the weights are, as --key does.
Difference compare(const std::filesystem::path& a, const std::filesystem::path& b,
                   const std::vector<std::string>& keys, const RunOptions& options);

}  // namespace ckavg
