#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "store/sink.h"

namespace ckavg::local {

/// Returns a sink for the file at `path`, which errors call `label`. Reserves `size` bytes at once,
/// so that a full disk fails early. If `durable`, `finish` returns only when the bytes are on the
/// disk.
std::unique_ptr<Sink> file_sink(const std::filesystem::path& path, std::string label, uint64_t size,
                                bool durable);

}  // namespace ckavg::local
