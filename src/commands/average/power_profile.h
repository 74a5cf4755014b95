// A power-function average gives the weights at step t a share in proportion to t^exponent, up to
// the step at which it is taken. They are from Karras et al., "Analyzing and Improving the Training
// Dynamics of Diffusion Models" (2024).
#pragma once

#include <span>
#include <vector>

namespace ckavg {

struct PowerProfile {
  double step;
  double exponent;
};

/// The exponent of the profile whose standard deviation is `width` times the length of training.
double exponent_of(double width);

/// The weights with which the sum of `known` comes closest to `wanted`. They may be negative.
std::vector<double> closest_mix(std::span<const PowerProfile> known, PowerProfile wanted);

}  // namespace ckavg
