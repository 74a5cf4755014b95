// Reads and lays out the data files of a distributed checkpoint. A data file is a sequence of
// blobs, each of which is a whole torch.save zip.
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

/// Opens the zips of `blobs`, which are indexes into `index.blobs`. Every blob must be a chunk of a
/// tensor, and lie in `file`. Returns the location of each chunk's elements.
std::vector<Piece> read_chunks(const SourcePtr& file, const Index& index,
                               std::span<const size_t> blobs);

/// Lays out one data file of the output, blob by blob.
class DataFileBuilder {
 public:
  /// A cache of the zip bytes around a chunk's data, which chunks of one dtype and shape share.
  using Frames = std::map<std::pair<DType, Shape>, std::shared_ptr<const pytorch::TensorZip>>;

  explicit DataFileBuilder(std::string name) : file_{.name = std::move(name)} {}

  [[nodiscard]] uint64_t size() const { return file_.size; }

  void add_mean(const ValuePtr& value, const Box& box, Frames& frames);

  /// Appends a copy of `blob`. If the blob is a tensor, `storage` is the byte range of the
  /// elements. That range is copied separately, so that its checksum is verified during the copy.
  void add_copy(const SourcePtr& source, const Blob& blob, const RecordPtr& storage);

  OutputFile finish() &&;

 private:
  void add(const RecordPtr& record);

  OutputFile file_;
  std::vector<std::shared_ptr<const pytorch::TensorZip>> zips_;  // By range. Null for a copy.
};

}  // namespace ckavg::dcp
