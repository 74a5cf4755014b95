// What `ckavg inspect` reports, in the form of its JSON. docs/cli.md lists the fields.
#pragma once

#include <filesystem>

#include "ckavg/options.h"
#include "codec/json.h"

namespace ckavg {

/// A checkpoint's contents or, if `named` is a folder of checkpoints, a list of them.
/// Of the selection, only `pattern` and `metrics_from` apply.
OrderedJson describe(const std::filesystem::path& named, const Selection& selection);

}  // namespace ckavg
