#include "formats/torch/tensor_zip.h"

#include "base/fail.h"
#include "base/text.h"
#include "formats/torch/tensor_nodes.h"

namespace ckavg::pytorch {

Tensor read_tensor_zip(const SourcePtr& source, uint64_t start, uint64_t size,
                       std::string_view name) {
  const Archive archive = read_zip(source, start, size);
  const pickle::Graph graph = pickle::read(archive.pickle->read(limits::kPickleBytes)).graph;
  if (is_tensor_node(graph, graph.root)) {
    if (auto tensor = decode_dense(graph, archive, graph.root, name)) return std::move(*tensor);
  }
  fail(ErrorKind::unsupported, "a chunk of {} is not a plain tensor", quote(name));
}

TensorZip::TensorZip(DType dtype, const Shape& shape) {
  pickle::Graph graph;
  graph.root =
      add_tensor(graph, {"0", dtype, shape, packed_strides(shape, row_major(shape.size()))});
  const auto add = [&](const std::string& name, const std::string& bytes) {
    members_.push_back({builder_.add("archive/" + name, bytes.size()), bytes});
    checksums_.push_back(checksum(Crc::crc32, bytes));
  };
  add("data.pkl", pickle::write(graph));
  add("byteorder", "little");
  add("version", "3\n");
  data_offset_ = builder_.add("archive/data/0", volume(shape) * size_of(dtype));
  size_ = builder_.size();
}

std::pair<std::string, std::string> TensorZip::frame(uint32_t checksum) const {
  std::vector<uint32_t> checksums = checksums_;
  checksums.push_back(checksum);
  std::vector<Patch> patches = members_;
  for (size_t i = 0; i < checksums.size(); ++i) patches.push_back(builder_.header(i, checksums[i]));
  std::string before(data_offset_, '\0');
  for (const Patch& patch : patches) before.replace(patch.offset, patch.bytes.size(), patch.bytes);
  return {std::move(before), builder_.ending(checksums).bytes};
}

}  // namespace ckavg::pytorch
