// The driver for TensorFlow's checkpoints (bundles), both name-based and object-based. A bundle is
// several files with one prefix. The output is therefore a folder, which can be published in one
// step and has its own state file, "checkpoint".
#pragma once

#include "formats/driver.h"

namespace ckavg::tensorflow {

extern const Driver kDriver;

/// Opens a bundle that is part of a larger checkpoint, such as a SavedModel. The output keeps the
/// bundle's name and gets no state file.
CheckpointPtr open_bare(const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
