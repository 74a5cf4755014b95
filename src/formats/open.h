// Tells a checkpoint's format from its content, and opens it.
#pragma once

#include <filesystem>

#include "ckavg/error.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Reads names, shapes and places, but no weights. If it is not a checkpoint, the error says what
/// it looks like.
CheckpointPtr open_checkpoint(const std::filesystem::path& path, Scope scope = Scope::whole,
                              Opening opening = Opening::eager);

/// The same for a format that is one file.
CheckpointPtr open_checkpoint_file(const SourcePtr& file, Scope scope = Scope::whole);

/// A quick look: whether it starts as a checkpoint does. It may yet be damaged.
bool looks_like_checkpoint(const std::filesystem::path& path);

/// Whether a folder holds one save of a training, with weights anywhere in it, and is no run.
/// `looks_like_checkpoint` is false for such a folder unless it has a known layout. This opens the
/// files in the folder.
bool is_checkpoint_tree(const std::filesystem::path& path);

/// The refusal, if `path` is a checkpoint in a layout that ckavg knows by name and cannot read. Ask
/// only of what no driver reads.
std::optional<Error> unsupported_layout(const std::filesystem::path& path);

/// The names in a folder, where a checkpoint of several files has one name for them all.
std::vector<std::string> list_checkpoint_names(const std::filesystem::path& folder);

/// The name that `list_checkpoint_names` has for the checkpoint at `path`, which may be one of its
/// files.
std::string checkpoint_name(const std::filesystem::path& path);

/// The files and folders that make up the checkpoint at `path`, if they exist.
std::vector<std::filesystem::path> paths_of_checkpoint(const std::filesystem::path& path);

/// Whether all that is left at `path` is a bundle's data without its index, as when deleting it was
/// cut short.
bool is_remnant(const std::filesystem::path& path);

/// The metadata alone, which is much quicker than opening it.
Metadata read_metadata(const std::filesystem::path& path);

/// Whether it has ckavg's record. False for what does not open.
bool is_own_output(const std::filesystem::path& path);

}  // namespace ckavg
