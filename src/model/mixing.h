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

/// Returns the method's name as --method spells it.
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

/// Whether the method keeps only some elements of each change (an input minus the base).
constexpr bool is_sparse(Method method) {
  return method == Method::ties || drops_at_random(method);
}

/// Whether the method sums only the changes that have the sign of their total.
constexpr bool elects_sign(Method method) {
  return method == Method::ties || method == Method::dare_ties;
}

/// The settings with which one tensor is merged. A "change" is an input minus the base.
struct Mixing {
  std::vector<double> weights;    ///< One for each input, not yet scaled to sum to 1.
  std::vector<double> densities;  ///< One for each input, if the method is sparse.
  double scale = 1;               ///< Multiplies the merged change.
  bool normalize = true;          ///< Divide by the sum of the weights that take part.
  bool rescale = false;           ///< Rescale the kept elements to the whole change's L1 norm.
  bool by_row = false;            ///< Model Stock measures its angle in each row.

  /// Returns the divisor of the weighted sum, for a method in which every weight takes part.
  [[nodiscard]] double divisor() const;
};

/// The magnitude threshold above which TIES keeps the elements of a change. Magnitudes are compared
/// as float32 bit patterns, which sort in the same order as the numbers.
struct Cutoff {
  uint32_t bits = 0;  ///< Every element of a larger magnitude is kept.
  uint64_t end = 0;   ///< An element of exactly that magnitude is kept if its index is below `end`.
};

/// Statistics of a whole tensor that a merge needs before writing. The engine fills them in once,
/// and a value shares them with all its casts.
struct Measurement {
  std::mutex mutex;
  bool is_done = false;

  /// Once measured, SLERP and Model Stock reduce to this weighted sum. The terms are the base, if
  /// any, and then the inputs. Null for Model Stock by row.
  std::shared_ptr<const Arithmetic> as_sum;

  std::vector<Cutoff> cutoffs;  ///< For each input of TIES.
  std::vector<float> rescales;  ///< For each input of TIES or DARE.

  /// For DoRA, one multiplier for each slice. For Model Stock, one for the tensor or one for each
  /// row.
  std::vector<float> multipliers;
};

}  // namespace ckavg
