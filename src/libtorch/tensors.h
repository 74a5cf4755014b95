// Between at::Tensor and the engine's view of a tensor.
#pragma once

#include <string>

#include "ckavg/libtorch.h"
#include "model/dtype.h"

namespace ckavg {

at::ScalarType to_scalar_type(DType dtype);

/// Throws for a tensor that is not a dense array of numbers. `name` is for the error.
DType dtype_of(const std::string& name, const at::Tensor& tensor);

/// The values packed in row-major order on the CPU. It is a copy only if it has to be.
at::Tensor packed_on_cpu(const at::Tensor& tensor);

/// Throws unless `given` has just the names and shapes of `expected`.
void check_same_layout(const StateDict& expected, const StateDict& given);

}  // namespace ckavg
