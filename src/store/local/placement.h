// Whether an output can be put at a local path, and how.
#pragma once

#include <filesystem>

#include "store/store.h"

namespace ckavg::local {

/// True for a folder that can be written in but not renamed, such as a mount point. Its files then
/// have to be replaced one by one.
bool is_fixed_in_place(const std::filesystem::path& folder);

/// Throws if another filesystem is mounted below the folder, as deleting it would empty that too.
void check_holds_no_mount(const std::filesystem::path& folder);

void check_writable(const std::filesystem::path& destination, Form form);

}  // namespace ckavg::local
