// Scalar conversions between stored elements and numbers, for what the vector kernels leave.
// A complex tensor is passed as twice as many of its components.
#pragma once

#include <cstddef>
#include <span>

#include "model/dtype.h"

namespace ckavg {

/// Reads `out.size()` elements. Floating ones are exact; booleans and integers go to double only.
void decode(DType dtype, const char* in, std::span<float> out);
void decode(DType dtype, const char* in, std::span<double> out);
void decode(DType dtype, const char* in, std::span<Int128> out);

/// Writes floating elements, each rounded once to nearest even.
void encode(DType dtype, std::span<const float> in, char* out);
void encode(DType dtype, std::span<const double> in, char* out);

/// Writes integers. False if one was out of range, and was clamped.
bool encode(DType dtype, std::span<const Int128> in, char* out);

double largest_finite(DType dtype);
bool has_infinity(DType dtype);

/// Negates every `step`th of `count` elements, starting with element `step - 1`.
void negate(DType dtype, char* elements, size_t count, size_t step);

}  // namespace ckavg
