// Conversions between at::Tensor and the engine's types.
#pragma once

#include <c10/util/StringUtil.h>

#include <string>

#include "ckavg/libtorch.h"
#include "model/dtype.h"

namespace ckavg {

/// Throws an Error, in place of `fail`. LibTorch's include folder may hold a different version of
/// fmt from the one that ckavg links, so no file that includes LibTorch may use fmt.
template <typename... Parts>
[[noreturn]] void refuse(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, c10::str(parts...));
}

at::ScalarType to_scalar_type(DType dtype);

/// Returns the tensor's dtype. Throws, naming `name`, unless the tensor is a dense array of
/// numbers.
DType dtype_of(const std::string& name, const at::Tensor& tensor);

/// Returns the tensor's values, contiguous and on the CPU. Copies only if necessary.
at::Tensor packed_on_cpu(const at::Tensor& tensor);

/// Throws unless `given` has exactly the names and shapes of `expected`.
void check_same_layout(const StateDict& expected, const StateDict& given);

}  // namespace ckavg
