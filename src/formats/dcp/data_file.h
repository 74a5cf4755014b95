// One of a distributed checkpoint's data files: its blobs stand one after another.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/dcp/metadata_file.h"
#include "formats/torch/tensor_zip.h"
#include "model/layout.h"

namespace ckavg::dcp {

/// Opens the zips of the numbered blobs, which are in `file` and are chunks of tensors. It gives
/// where each one's elements are.
std::vector<Piece> read_chunks(const SourcePtr& file, const Index& index,
                               std::span<const size_t> blobs);

class DataFileBuilder {
 public:
  /// Chunks of one dtype and shape share the bytes around their data.
  using Frames = std::map<std::pair<DType, Shape>, std::shared_ptr<const pytorch::TensorZip>>;

  explicit DataFileBuilder(std::string name) : file_{.name = std::move(name)} {}

  [[nodiscard]] uint64_t size() const { return file_.size; }

  void add_mean(const ValuePtr& value, const Box& box, Frames& frames);

  /// A tensor's `storage` is copied as its own record, so that its checksum is verified on the way.
  void add_copy(const SourcePtr& source, const Blob& blob, const RecordPtr& storage);

  OutputFile finish() &&;

 private:
  void add(const RecordPtr& record);

  OutputFile file_;
  std::vector<std::shared_ptr<const pytorch::TensorZip>> zips_;  // By range. Null for a copy.
};

}  // namespace ckavg::dcp
