#pragma once

#include <filesystem>

#include "os/descriptor.h"
#include "store/source.h"

namespace ckavg::local {

/// Opens a regular file for reading. The source stays readable if the file is deleted or renamed
/// over, unless more files are open than the descriptor limit allows. In that case the file is
/// reopened when needed, and a change is an error.
SourcePtr open_file(const std::filesystem::path& path);

/// Returns the descriptor of a source from `open_file`, or null for any other source.
std::shared_ptr<const Descriptor> descriptor_of(const Source& source);

}  // namespace ckavg::local
