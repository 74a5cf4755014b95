// What `ckavg inspect` reports, in the form of its JSON. docs/cli.md lists the fields.
#pragma once

#include <filesystem>
#include <string>

#include "codec/json.h"

namespace ckavg {

/// A checkpoint's contents or, if `named` is a folder of checkpoints, a list of them.
OrderedJson describe(const std::filesystem::path& named, const std::string& pattern);

}  // namespace ckavg
