#pragma once

#include <filesystem>

#include "store/source.h"

namespace ckavg::local {

/// Opens a regular file for reading. It stays readable if it is deleted or renamed over, unless
/// more files are open than the descriptor limit allows: then it is reopened when needed, and a
/// change is an error.
SourcePtr open_file(const std::filesystem::path& path);

}  // namespace ckavg::local
