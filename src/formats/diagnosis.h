// Says what something is that no driver reads.
#pragma once

#include <filesystem>
#include <optional>

#include "ckavg/error.h"
#include "formats/driver.h"

namespace ckavg {

/// The refusal for a checkpoint in a layout that ckavg knows by name and cannot read.
std::optional<Error> unsupported_layout(const Probe& probe);

/// What a file that is no checkpoint looks like, from its first bytes, and what to do about it.
std::string_view diagnose(std::string_view head);

}  // namespace ckavg
