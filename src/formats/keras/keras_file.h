// Keras keeps a model's variables in an HDF5 file, with names such as "layers/dense/vars/0" and
// "optimizer/vars/3". That file stands alone, as NAME.weights.h5, or is the member
// model.weights.h5 of a zip, NAME.keras, beside the model's config.json.
#pragma once

#include "formats/driver.h"

namespace ckavg::keras {

extern const Driver kDriver;

}  // namespace ckavg::keras
