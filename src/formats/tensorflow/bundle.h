// TensorFlow's checkpoints, name-based and object-based. A bundle is several files with one prefix,
// so its output is a folder, which can be published in one step and has its own state file.
#pragma once

#include "formats/driver.h"

namespace ckavg::tensorflow {

extern const Driver kDriver;

/// For a bundle that is part of something else. Its output keeps its name, and gains no state file.
CheckpointPtr open_bare(const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
