#include "model/mixing.h"

#include <cmath>
#include <numeric>

namespace ckavg {

std::optional<Method> method_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(Method::dare_ties); ++i) {
    if (name_of(static_cast<Method>(i)) == name) return static_cast<Method>(i);
  }
  return std::nullopt;
}

double Mixing::divisor() const {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  return normalize && std::abs(total) >= 1e-8 ? total : 1;
}

}  // namespace ckavg
