// Power-function averages, from Karras et al., "Analyzing and Improving the Training Dynamics of
// Diffusion Models" (2024). In such an average, the model at step t has a share in proportion to
// t^exponent, up to the step at which the average is taken. That curve is the average's "profile".
#pragma once

#include <span>
#include <vector>

namespace ckavg {

struct PowerProfile {
  double step;  ///< The step at which the average is taken.
  double exponent;
};

/// Returns the exponent of the profile whose standard deviation is `width` times the length of
/// training.
double exponent_of(double width);

/// Returns the weights whose weighted sum of the `known` profiles is closest to `wanted`. Weights
/// may be negative.
std::vector<double> closest_mix(std::span<const PowerProfile> known, PowerProfile wanted);

}  // namespace ckavg
