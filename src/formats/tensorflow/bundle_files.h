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

/// Returns the prefix of the bundle that `path` refers to, or nullopt. `path` may be the prefix
/// itself, one of the bundle's files, or a folder that holds exactly one bundle.
std::optional<std::filesystem::path> find_prefix(const std::filesystem::path& path);

/// Returns the prefix in the name of an index, a data shard or a .meta graph. Returns nullopt for
/// any other name.
std::optional<std::string> prefix_of(std::string_view name);

/// Returns the bundle's files that exist, with the index first and the data last.
std::vector<std::filesystem::path> files_of(const std::filesystem::path& prefix);

}  // namespace ckavg::tensorflow
