// Small operations on the local disk, which the rest of store/local is built on.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>

#include "store/store.h"

namespace ckavg::local {

enum class Links : uint8_t { follow, keep };

/// Calls stat or lstat. Returns nullopt if the path does not exist or is inaccessible, and throws
/// if the disk fails.
std::optional<struct stat> examine(const std::filesystem::path& path, Links links);

Version version_of(const struct stat& status);
std::vector<Listed> list(const std::filesystem::path& folder);
Snapshot snapshot(const std::filesystem::path& path);

/// Compares two versions by size and modification time only, since a rename changes a file's tag.
bool is_same_but_renamed(const Version& a, const Version& b);

/// Returns the parent folder, or "." for a bare name.
std::filesystem::path parent_of(const std::filesystem::path& path);

/// Creates a folder and its parents. If `durable`, they survive a power cut.
void create_folders(const std::filesystem::path& folder, bool durable);

/// Calls fsync on a folder, so that its entries survive a power cut.
void flush_folder(const std::filesystem::path& folder);

/// Renames without replacing. On failure returns false and sets errno, to EEXIST if `to` exists.
bool rename_unless_taken(const std::filesystem::path& from, const std::filesystem::path& to);

bool may_write_in(const std::filesystem::path& folder);

}  // namespace ckavg::local
