#pragma once

#include <cstdint>
#include <string>

namespace ckavg {

/// The rule that --weighting names. docs/selection.md has the formulas.
struct Weighting {
  enum class Kind : uint8_t { uniform, ramp, wsm, ema, steps, power, posthoc, interval };

  Kind kind = Kind::uniform;
  double parameter = 0;  ///< The decay of `ema`, or the width of `power` and `posthoc`.
  std::string text;      ///< As the user wrote it. Empty if --weighting was not given.

  /// Parses the value of --weighting. Empty text means uniform. Throws a usage error if malformed.
  static Weighting parse(const std::string& text);

  /// Whether the weights depend on the inputs' positions by age, and not on their steps.
  [[nodiscard]] bool goes_by_position() const { return kind <= Kind::ema; }

  /// Whether an input's weight covers the steps since the checkpoint before it, so that the earlier
  /// checkpoint's step must be known.
  [[nodiscard]] bool needs_previous_step() const {
    return kind == Kind::steps || kind == Kind::power;
  }

  /// Whether weights of opposite signs cancel, so that the sum needs more precision.
  [[nodiscard]] bool subtracts() const { return kind >= Kind::posthoc; }
};

/// Throws a usage error unless a power-function average can have this relative width.
void check_width(double width);

}  // namespace ckavg
