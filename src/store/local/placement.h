// Whether an output can be put at a local path, and how.
#pragma once

#include <filesystem>

#include "store/store.h"

namespace ckavg::local {

/// Whether `folder` exists but cannot be renamed, as a mount point cannot. The files in such a
/// folder have to be replaced one by one.
bool is_fixed_in_place(const std::filesystem::path& folder);

/// Throws if another filesystem is mounted below `folder`. Deleting the folder would empty that
/// filesystem too.
void check_holds_no_mount(const std::filesystem::path& folder);

void check_writable(const std::filesystem::path& destination, Form form);

}  // namespace ckavg::local
