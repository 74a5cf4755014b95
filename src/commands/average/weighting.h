// What --weighting gives each input. docs/selection.md has the formulas.
#pragma once

#include <span>
#include <vector>

#include "ckavg/options.h"
#include "frameworks/facts.h"
#include "select/selection.h"

namespace ckavg {

struct Weighting {
  enum class Kind : uint8_t { uniform, ramp, wsm, ema, steps, power, posthoc, interval };

  Kind kind = Kind::uniform;
  double parameter = 0;  ///< The decay, or the width.

  /// Empty text is uniform. Anything malformed is a usage error.
  static Weighting parse(std::string_view text);

  /// Whether it goes by the inputs' places in the list, and not by their steps.
  [[nodiscard]] bool goes_by_position() const { return kind <= Kind::ema; }

  /// Whether weights of opposite signs cancel, so that the sum needs more precision.
  [[nodiscard]] bool subtracts() const { return kind >= Kind::posthoc; }
};

/// Throws unless a profile can have this relative width.
void check_width(double width);

/// One weight for each of the choice's inputs, before scaling. Their steps must be filled in.
std::vector<double> weigh(const Choice& choice, std::span<const Facts> facts,
                          const AverageOptions& options, Diagnostics& found);

}  // namespace ckavg
