// Reads the oldest version of the HDF5 format, which h5py writes by default:
//
//   superblock      version 0 or 1, which leads to the root group's object header
//   object header   version 1: a list of messages, which may go on in further blocks
//   group           a message that names a B-tree of its members, and a heap of their names
//   dataset         messages for its shape, its element type and the place of its data
//
// The reader only locates each dataset's data, and there is no writer. An output is a copy of an
// input file with new bytes at those offsets.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "store/record.h"

namespace ckavg::hdf5 {

constexpr std::string_view kMagic = "\x89HDF\r\n\x1a\n";

struct Dataset {
  std::string name;  ///< Such as "layers/dense/vars/0".
  /// NumPy's name for the element type, or "bfloat16". Empty for an unsupported type, such as a
  /// big-endian one.
  std::string dtype;
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  ///< The file offset of the elements, which are in row-major order.
  uint64_t size = 0;
};

struct File {
  std::vector<Dataset> datasets;  ///< Every dataset that does not hold text.
  /// The size that the superblock states. libhdf5 ignores any bytes past that size.
  uint64_t size = 0;
};

File read(const Record& file);

}  // namespace ckavg::hdf5
