// On request, Megatron lists the SHA-256 of each file of a checkpoint, and verifies the hashes when
// loading:
//
//   {"algorithm": "sha256", "files": {".metadata": "9f86...", "__0_0.distcp": "..."}}
#pragma once

#include <filesystem>

#include "model/layout.h"

namespace ckavg::dcp {

constexpr const char* kIntegrityFile = "integrity.json";

/// Returns whether the folder has an integrity.json that lists files.
bool has_integrity_file(const std::filesystem::path& folder);

/// Adds integrity.json to a layout, and has the engine compute the hashes of the other files.
void add_integrity_file(Layout& layout);

}  // namespace ckavg::dcp
