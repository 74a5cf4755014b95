// Identifies files and folders that no format driver reads, so that the error can say what they
// are.
#pragma once

#include <filesystem>
#include <optional>

#include "ckavg/error.h"
#include "formats/driver.h"

namespace ckavg {

/// Returns the error to report if the probed path is in a layout that ckavg recognises but cannot
/// read, such as Orbax or GGUF. Otherwise returns nullopt.
std::optional<Error> unsupported_layout(const Probe& probe);

/// Returns a message for a file that is not a checkpoint: what the file's first bytes look like,
/// and what the user can do.
std::string_view diagnose(std::string_view head);

}  // namespace ckavg
