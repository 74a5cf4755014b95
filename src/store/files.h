#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/limits.h"
#include "store/source.h"

namespace ckavg {

/// Opens a regular file for reading. It stays readable if it is deleted or renamed over, unless
/// more files are open than the descriptor limit allows: then it is reopened when needed, and a
/// change is an error.
SourcePtr open_input(const std::filesystem::path& path);

/// All of a small file, such as a config.
std::string read_small_file(const std::filesystem::path& path,
                            const Limit& limit = limits::kIndexBytes);

/// The names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// These follow links, and are false where the path leads nowhere. They throw if the disk fails.
bool is_folder(const std::filesystem::path& path);
bool is_file(const std::filesystem::path& path);
bool same_file(const std::filesystem::path& a, const std::filesystem::path& b);

/// In nanoseconds, or 0 where the path leads nowhere.
int64_t modified_time(const std::filesystem::path& path);

/// The device and the inode, which two names of one file share.
using FileId = std::pair<uint64_t, uint64_t>;
FileId file_id(const std::filesystem::path& path);

/// The absolute path with every link that exists resolved, and no trailing slash.
std::filesystem::path resolved(const std::filesystem::path& path);

/// The absolute path with no dots and no trailing slash. Links are left as they are.
std::filesystem::path absolute_normal(const std::filesystem::path& path);

/// The last name in `path`, also where it ends in a slash or a dot.
std::string base_name(const std::filesystem::path& path);

/// Whether `path` is `folder` or lies below it, once links are resolved.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace ckavg
