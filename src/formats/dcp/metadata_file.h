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
  size_t item = 0;
  Box box;
  size_t file = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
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
};

Index read_index(std::string metadata);

/// Returns an edited copy of `metadata`, the pickle that `index` was read from. The copy has the
/// blob offsets, blob sizes and dtypes of `index`, and omits the items that are marked in
/// `dropped`.
std::string write_index(std::string metadata, const Index& index, const std::vector<bool>& dropped);

}  // namespace ckavg::dcp
