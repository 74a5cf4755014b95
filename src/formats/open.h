// Tells a checkpoint's format from its content, and opens it.
#pragma once

#include <filesystem>

#include "model/checkpoint.h"

namespace ckavg {

/// Reads names, shapes and places, but no weights. If it is not a checkpoint, the error says what
/// it looks like.
CheckpointPtr open_checkpoint(const std::filesystem::path& path, Scope scope = Scope::whole);

/// The same for a format that is one file.
CheckpointPtr open_checkpoint_file(const SourcePtr& file, Scope scope = Scope::whole);

/// A quick look: whether it starts as a checkpoint does. It may yet be damaged.
bool looks_like_checkpoint(const std::filesystem::path& path);

/// The files and folders that make up the checkpoint at `path`, if they exist.
std::vector<std::filesystem::path> paths_of_checkpoint(const std::filesystem::path& path);

/// Whether all that is left at `path` is a bundle's data without its index, as when deleting it was
/// cut short.
bool is_remnant(const std::filesystem::path& path);

/// The metadata alone, which is much quicker than opening it.
Metadata read_metadata(const std::filesystem::path& path);

}  // namespace ckavg
