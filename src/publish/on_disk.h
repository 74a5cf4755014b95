// A checkpoint as files, whatever it holds: telling whether it has changed, and deleting it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "ckavg/options.h"

namespace ckavg {

/// From the files' sizes and times alone. Any write changes it, and so does copying.
struct Stamp {
  uint64_t size = 0;
  int64_t modified = 0;  ///< Of the newest file, in nanoseconds.

  bool operator==(const Stamp&) const = default;
};

/// Empty if nothing is there.
std::optional<Stamp> stamp_of(const std::filesystem::path& checkpoint);

/// From the files' sizes and samples of their bytes, so it survives a move or a copy. The samples
/// include a zip's directory, and with it every record's checksum. Empty if nothing is there.
std::string fingerprint_of(const std::filesystem::path& checkpoint);

/// Reads all of a checkpoint's weights, and gives what is wrong with it, if it is damaged.
std::optional<std::string> find_damage(const std::filesystem::path& checkpoint,
                                       const RunOptions& options);

/// Deletes all its files. A link is deleted, and not what it leads to. It need not exist.
void remove_checkpoint(const std::filesystem::path& checkpoint);

/// An absolute form of `path` that is the same however its folder is spelled.
std::filesystem::path place_of(const std::filesystem::path& path);

}  // namespace ckavg
