// The settings with which one tensor is merged, and what is measured of the tensor before its merge
// is written. docs/merging.md has each method's formula.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "ckavg/options.h"
#include "model/arithmetic.h"

namespace ckavg {

/// As --method spells it.
constexpr std::string_view name_of(Method method) {
  switch (method) {
    case Method::mean: return "mean";
    case Method::slerp: return "slerp";
    case Method::model_stock: return "model-stock";
    case Method::ties: return "ties";
    case Method::dare_linear: return "dare-linear";
    case Method::dare_ties: return "dare-ties";
  }
  return {};
}

std::optional<Method> method_named(std::string_view name);

constexpr bool drops_at_random(Method method) {
  return method == Method::dare_linear || method == Method::dare_ties;
}

/// Whether the method keeps only a share of each change.
constexpr bool is_sparse(Method method) {
  return method == Method::ties || drops_at_random(method);
}

/// Whether the method sums only the changes that have the sign of their total.
constexpr bool elects_sign(Method method) {
  return method == Method::ties || method == Method::dare_ties;
}

struct Mixing {
  std::vector<double> weights;    ///< One for each input, not yet scaled to sum to 1.
  std::vector<double> densities;  ///< One for each input, if the method is sparse.
  double scale = 1;               ///< Multiplies the merged change.
  bool normalize = true;          ///< Divide by the sum of the weights that take part.
  bool rescale = false;           ///< What is kept of a change gets the whole change's L1 norm.
  bool by_row = false;            ///< Model Stock measures its angle in each row.

  /// What the weighted sum is divided by, for a method in which every weight takes part.
  [[nodiscard]] double divisor() const;
};

/// Which elements of a change TIES keeps. The bits of a float32's size sort as the sizes do.
struct Cutoff {
  uint32_t bits = 0;  ///< Every larger element is kept.
  uint64_t end = 0;   ///< An element of just that size is kept if its index is below this.
};

/// The engine fills this in, once for a value and all its casts.
struct Measurement {
  std::mutex mutex;
  bool is_done = false;

  /// Once measured, SLERP and Model Stock are weighted sums: of any base, and then of the inputs.
  /// Null for Model Stock by row.
  std::shared_ptr<const Arithmetic> as_sum;

  std::vector<Cutoff> cutoffs;  ///< For each input of TIES.
  std::vector<float> rescales;  ///< For each input of TIES or DARE.

  /// The multiplier of each slice under DoRA. Under Model Stock, that of the whole or of each row.
  std::vector<float> multipliers;
};

}  // namespace ckavg
