#pragma once

#include <filesystem>

#include "os/descriptor.h"
#include "store/source.h"

namespace ckavg::local {

/// Opens a regular file for reading. It stays readable if it is deleted or renamed over, unless
/// more files are open than the descriptor limit allows: then it is reopened when needed, and a
/// change is an error.
SourcePtr open_file(const std::filesystem::path& path);

/// Null unless the source is such a file.
std::shared_ptr<const Descriptor> descriptor_of(const Source& source);

}  // namespace ckavg::local
