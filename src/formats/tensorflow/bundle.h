// TensorFlow's checkpoints, name-based and object-based. A bundle is several files with one prefix,
// so its output is a folder, which can be published in one step and has its own state file.
#pragma once

#include <filesystem>

#include "model/checkpoint.h"

namespace ckavg::tensorflow {

/// `path` is how the user named it.
CheckpointPtr open(const std::filesystem::path& path, const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
