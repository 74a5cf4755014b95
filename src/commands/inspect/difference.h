#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ckavg/options.h"
#include "engine/wide_sum.h"

namespace ckavg {

/// How far some elements of B are from those of A.
struct Distance {
  WideNorm of_difference;
  WideNorm of_a;
  double largest = 0;

  /// Elements that differ where one is NaN or infinite. They are left out of the other figures.
  uint64_t not_finite = 0;

  /// |B - A| / |A| in the Euclidean norm. Infinite if only A is zero.
  [[nodiscard]] double relative() const { return of_difference.over(of_a); }
  void add(const Distance& other);
};

struct Difference {
  struct Item {
    std::string name;
    Distance distance;
  };
  Distance overall;           ///< Of the floating tensors, with a tie counted once.
  std::vector<Item> tensors;  ///< The most changed first.

  /// These have no distance: one lacks them, their shapes differ, or they differ and are opaque.
  std::vector<std::string> only_in_a;
  std::vector<std::string> only_in_b;
  std::vector<std::string> incomparable;
};

/// Streams the weights of two checkpoints, in any formats.
Difference compare(const std::filesystem::path& a, const std::filesystem::path& b,
                   const std::vector<std::string>& keys, const RunOptions& options);

}  // namespace ckavg
