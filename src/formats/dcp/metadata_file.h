// A distributed checkpoint's .metadata is a plain pickle of an object with:
//
//   state_dict_metadata   name -> properties (dtype first), size and chunks; or nothing, for bytes
//   storage_data          (fqn, offset) -> relative_path, offset and length
//   planner_data          name -> its path in the nested state, if that was flattened
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/box.h"
#include "model/dtype.h"

namespace ckavg::dcp {

/// One chunk of a tensor, or one value that is not a tensor. Either is stored as a whole torch.save
/// zip within a data file. `item` and `file` are indexes into the vectors of `Index`.
struct Blob {
  uint32_t item = 0;
  uint32_t file = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
  size_t box_start = 0;  ///< Where the chunk's box starts in `Index::coordinates`.
};

struct Item {
  std::string name;
  std::vector<std::string> path;
  std::optional<DType> dtype;  ///< Empty if the item is not a tensor.
  Shape shape;
};

struct Index {
  std::vector<Item> items;
  std::vector<Blob> blobs;
  std::vector<std::string> files;

  /// Each chunk's origin, and then its extent. There may be millions of chunks, and as a Box each
  /// would take three times the memory.
  std::vector<uint64_t> coordinates;

  [[nodiscard]] Box box_of(const Blob& blob) const;
};

Index read_index(std::string metadata);

/// Returns an edited copy of `metadata`, the pickle that `index` was read from. The copy has the
/// blob offsets, blob sizes and dtypes of `index`, and omits the items that are marked in
/// `dropped`.
std::string write_index(std::string metadata, const Index& index, const std::vector<bool>& dropped);

}  // namespace ckavg::dcp
