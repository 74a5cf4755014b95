// TensorFlow's checkpoints, name-based and object-based. A bundle is several files with one prefix,
// so its output is a folder, which can be published in one step and has its own state file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg::tensorflow {

/// The prefix that `path` means: itself, that of its ".index", or that of a folder's only bundle.
std::optional<std::filesystem::path> find_prefix(const std::filesystem::path& path);

/// The prefix that a file's name has, if it is an index, a data shard or a graph.
std::optional<std::string> prefix_of(std::string_view name);

/// Those of a bundle's files that exist, the index first and the data last.
std::vector<std::filesystem::path> files_of(const std::filesystem::path& prefix);

/// `path` is how the user named it.
CheckpointPtr open(const std::filesystem::path& path, const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
