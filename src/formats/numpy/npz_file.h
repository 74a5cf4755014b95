// NumPy's .npz, which Marian and MLX write too, is a zip with a member NAME.npy for each array:
//
//   "\x93NUMPY", and two bytes for the version
//   the header's length: 2 bytes in version 1, and 4 after that
//   the header, a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }
//   the elements
#pragma once

#include "formats/driver.h"

namespace ckavg::numpy {

extern const Driver kDriver;

}  // namespace ckavg::numpy
