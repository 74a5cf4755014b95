// What `ckavg inspect` reports, in the form of its JSON. docs/cli.md lists the fields.
#pragma once

#include <filesystem>

#include "ckavg/options.h"
#include "codec/json.h"

namespace ckavg {

/// Describes the checkpoint at `named` or, if `named` is a folder of checkpoints, lists them. Only
/// `pattern` and `metrics_from` of `selection` are used.
OrderedJson describe(const std::filesystem::path& named, const Selection& selection);

}  // namespace ckavg
