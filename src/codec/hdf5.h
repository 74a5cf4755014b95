// HDF5 in its oldest form, which h5py writes unless it is asked for another:
//
//   superblock      version 0 or 1, which leads to the root group's object header
//   object header   version 1: a list of messages, which may go on in further blocks
//   group           a message that names a B-tree of its members, and a heap of their names
//   dataset         messages for its shape, its element type and the place of its data
//
// This only finds the data. An output is a copy of the file with other bytes in those places.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "store/record.h"

namespace ckavg::hdf5 {

constexpr std::string_view kMagic = "\x89HDF\r\n\x1a\n";

struct Dataset {
  std::string name;  ///< Such as "layers/dense/vars/0".
  /// As NumPy calls it, or "bfloat16". Empty for any other, such as a big-endian one.
  std::string dtype;
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  ///< Of its elements, which are in row-major order.
  uint64_t size = 0;
};

struct File {
  std::vector<Dataset> datasets;  ///< All but those of text.
  uint64_t size = 0;              ///< As its superblock has it. The library ignores what follows.
};

File read(const Record& file);

}  // namespace ckavg::hdf5
