// Scalar conversions between stored elements and numbers, for the dtypes and cases that the vector
// kernels do not handle. These functions take no complex dtype: pass N complex64 elements as 2N
// float32 elements, each real part followed by its imaginary part.
#pragma once

#include <cstddef>
#include <span>

#include "model/dtype.h"

namespace ckavg {

/// Reads `out.size()` elements. No floating element is rounded, provided that `out`'s type is at
/// least as wide as `dtype`. The float overload does not accept booleans or integers.
void decode(DType dtype, const char* in, std::span<float> out);
void decode(DType dtype, const char* in, std::span<double> out);
void decode(DType dtype, const char* in, std::span<Int128> out);

/// Writes floating elements, each rounded once to nearest even.
void encode(DType dtype, std::span<const float> in, char* out);
void encode(DType dtype, std::span<const double> in, char* out);

/// Writes integers. Returns false if any value was out of range and had to be clamped.
bool encode(DType dtype, std::span<const Int128> in, char* out);

double largest_finite(DType dtype);
bool has_infinity(DType dtype);

/// Negates every `step`th of `count` elements, starting with element `step - 1`.
void negate(DType dtype, char* elements, size_t count, size_t step);

}  // namespace ckavg
