// Reads and lays out a torch.save zip of a single tensor. A distributed checkpoint holds thousands
// of these.
#pragma once

#include <string>
#include <utility>

#include "codec/zip.h"
#include "model/tensor.h"

namespace ckavg::pytorch {

/// Returns the tensor in the zip that occupies `size` bytes of `source`, from offset `start`.
Tensor read_tensor_zip(const SourcePtr& source, uint64_t start, uint64_t size,
                       std::string_view name);

/// A template for the zip's bytes around the data. One template serves every row-major tensor of
/// the given dtype and shape.
class TensorZip {
 public:
  TensorZip(DType dtype, const Shape& shape);

  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] uint64_t data_offset() const { return data_offset_; }

  /// Returns the bytes before and the bytes after the data, given the data's CRC32.
  [[nodiscard]] std::pair<std::string, std::string> frame(uint32_t checksum) const;

 private:
  zip::Builder builder_;
  std::vector<Patch> members_;  // Every member except the tensor's data, which comes last.
  std::vector<uint32_t> checksums_;
  uint64_t data_offset_ = 0;
  uint64_t size_ = 0;
};

}  // namespace ckavg::pytorch
