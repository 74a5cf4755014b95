#pragma once

#include <filesystem>
#include <functional>

#include "os/descriptor.h"

namespace ckavg {

/// Locks the file at `path`, which is created and never removed, until the result is destroyed or
/// the process dies. While another holds it, `waiting` is called again and again, and may throw.
Descriptor lock_file(const std::filesystem::path& path, const std::function<void()>& waiting);

}  // namespace ckavg
