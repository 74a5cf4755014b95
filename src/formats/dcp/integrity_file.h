// On request, Megatron lists the SHA-256 of each file of a checkpoint, and checks them on loading:
//
//   {"algorithm": "sha256", "files": {".metadata": "9f86...", "__0_0.distcp": "..."}}
#pragma once

#include <filesystem>

#include "model/layout.h"

namespace ckavg::dcp {

constexpr const char* kIntegrityFile = "integrity.json";

/// Whether the folder has such a list.
bool has_integrity_file(const std::filesystem::path& folder);

/// Adds the list to a layout, and has the engine compute the hashes for it.
void add_integrity_file(Layout& layout);

}  // namespace ckavg::dcp
