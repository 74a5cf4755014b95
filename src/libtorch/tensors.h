// Between at::Tensor and the engine's view of a tensor.
#pragma once

#include <c10/util/StringUtil.h>

#include <string>

#include "ckavg/libtorch.h"
#include "model/dtype.h"

namespace ckavg {

/// Stands in for `fail` here. LibTorch's include folder may hold an fmt of another version than the
/// one that we link, so no file that sees it may use fmt.
template <typename... Parts>
[[noreturn]] void refuse(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, c10::str(parts...));
}

at::ScalarType to_scalar_type(DType dtype);

/// Throws for a tensor that is not a dense array of numbers. `name` is for the error.
DType dtype_of(const std::string& name, const at::Tensor& tensor);

/// The values packed in row-major order on the CPU. It is a copy only if it has to be.
at::Tensor packed_on_cpu(const at::Tensor& tensor);

/// Throws unless `given` has just the names and shapes of `expected`.
void check_same_layout(const StateDict& expected, const StateDict& given);

}  // namespace ckavg
