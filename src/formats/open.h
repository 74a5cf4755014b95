// Detects a checkpoint's format from its content, and opens the checkpoint.
#pragma once

#include <filesystem>

#include "ckavg/error.h"
#include "model/checkpoint.h"

namespace ckavg {

/// Reads the tensors' names, shapes and offsets, but no weights. If `path` is not a checkpoint, the
/// error says what the path seems to hold.
CheckpointPtr open_checkpoint(const std::filesystem::path& path, Scope scope = Scope::whole,
                              Opening opening = Opening::eager);

/// Like `open_checkpoint`, for a checkpoint that is a single, already opened file.
CheckpointPtr open_checkpoint_file(const SourcePtr& file, Scope scope = Scope::whole);

/// Returns whether some driver recognises `path`, or the path exists but cannot be probed. This
/// check is quick, and does not rule out damage.
bool looks_like_checkpoint(const std::filesystem::path& path);

/// Returns whether a folder holds a single save of a training, with weights anywhere inside, as
/// opposed to a run of many saves. `looks_like_checkpoint` is false for such a folder unless the
/// folder has a known layout. This check opens the files in the folder.
bool is_checkpoint_tree(const std::filesystem::path& path);

/// Returns the error to report if `path` is in a layout that ckavg recognises but cannot read. Call
/// this only for a path that no driver recognises.
std::optional<Error> unsupported_layout(const std::filesystem::path& path);

/// Lists a folder. A checkpoint that consists of several files appears once, under a single name.
std::vector<std::string> list_checkpoint_names(const std::filesystem::path& folder);

/// Returns the name under which `list_checkpoint_names` lists the checkpoint at `path`. `path` may
/// be one of the checkpoint's files.
std::string checkpoint_name(const std::filesystem::path& path);

/// Returns the existing files and folders that make up the checkpoint at `path`.
std::vector<std::filesystem::path> paths_of_checkpoint(const std::filesystem::path& path);

/// Returns whether all that is left at `path` is a TensorFlow bundle's data without the index, as
/// after an interrupted deletion.
bool is_remnant(const std::filesystem::path& path);

/// Reads only a checkpoint's metadata, which is much quicker than `open_checkpoint`.
Metadata read_metadata(const std::filesystem::path& path);

/// Returns whether the checkpoint has a provenance record, which shows that ckavg wrote it. Returns
/// false if `path` is damaged or is not a checkpoint.
bool is_own_output(const std::filesystem::path& path);

}  // namespace ckavg
