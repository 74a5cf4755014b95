// Small operations on the local disk, which the rest of this folder is made of.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>

#include "store/store.h"

namespace ckavg::local {

enum class Links : uint8_t { follow, keep };

/// Empty where the path leads nowhere. It throws if the disk fails.
std::optional<struct stat> examine(const std::filesystem::path& path, Links links);

Version version_of(const struct stat& status);
std::vector<Listed> list(const std::filesystem::path& folder);
Snapshot snapshot(const std::filesystem::path& path);

/// Renaming a file changes its version's tag, so afterwards only the rest can be compared.
bool is_same_but_renamed(const Version& a, const Version& b);

/// "." for a bare name.
std::filesystem::path parent_of(const std::filesystem::path& path);

/// Creates a folder and its parents. If `durable`, they survive a power cut.
void create_folders(const std::filesystem::path& folder, bool durable);

/// Puts a folder's list of names on the disk.
void flush_folder(const std::filesystem::path& folder);

/// False, with errno set to EEXIST, if something is at `to`. Any other failure sets errno too.
bool rename_unless_taken(const std::filesystem::path& from, const std::filesystem::path& to);

bool may_write_in(const std::filesystem::path& folder);

}  // namespace ckavg::local
