// A torch.save of one tensor, as a distributed checkpoint holds by the thousand.
#pragma once

#include <string>
#include <utility>

#include "codec/zip.h"
#include "model/tensor.h"

namespace ckavg::pytorch {

/// The tensor in the zip that takes `size` bytes of `source` from `start`.
Tensor read_tensor_zip(const SourcePtr& source, uint64_t start, uint64_t size,
                       std::string_view name);

/// The bytes around the data of any row-major tensor of one dtype and shape.
class TensorZip {
 public:
  TensorZip(DType dtype, const Shape& shape);

  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] uint64_t data_offset() const { return data_offset_; }

  /// What comes before and after data with the given checksum.
  [[nodiscard]] std::pair<std::string, std::string> frame(uint32_t checksum) const;

 private:
  zip::Builder builder_;
  std::vector<Patch> members_;  // All but the data, which is last.
  std::vector<uint32_t> checksums_;
  uint64_t data_offset_ = 0;
  uint64_t size_ = 0;
};

}  // namespace ckavg::pytorch
