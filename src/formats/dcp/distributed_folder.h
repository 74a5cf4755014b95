// A folder of torch.distributed.checkpoint: .metadata, and data files that are each a run of whole
// torch.save zips, one for each chunk.
#pragma once

#include <filesystem>

#include "model/checkpoint.h"

namespace ckavg::dcp {

/// True also for a folder whose save did not finish, which `open` then refuses.
bool recognises(const std::filesystem::path& folder);

CheckpointPtr open(const std::filesystem::path& folder, Scope scope);

/// It throws as `open` does for an unfinished save, but reads no chunk.
Metadata read_metadata(const std::filesystem::path& folder);

}  // namespace ckavg::dcp
