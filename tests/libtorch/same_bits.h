#pragma once

#include <ATen/core/Tensor.h>

namespace ckavg {

inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bits = [](const at::Tensor& tensor) {
    return tensor.flatten().clone(at::MemoryFormat::Contiguous).view(at::kByte);
  };
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && bits(a).equal(bits(b));
}

}  // namespace ckavg
