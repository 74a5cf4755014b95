// The names of a bundle's files: PREFIX.index, PREFIX.data-0000I-of-0000N and perhaps PREFIX.meta.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::tensorflow {

std::filesystem::path with_suffix(const std::filesystem::path& prefix, std::string_view suffix);
std::filesystem::path folder_of(const std::filesystem::path& prefix);
std::string shard_suffix(uint64_t shard, uint64_t count);

/// The prefix that `path` means: itself, that of its ".index", or that of a folder's only bundle.
std::optional<std::filesystem::path> find_prefix(const std::filesystem::path& path);

/// The prefix that a file's name has, if it is an index, a data shard or a graph.
std::optional<std::string> prefix_of(std::string_view name);

/// Those of a bundle's files that exist, the index first and the data last.
std::vector<std::filesystem::path> files_of(const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
