// The interface that each format implements for the table in open.cpp. A driver knows how the
// format's bytes hold tensors, but not what the tensors mean to a trainer.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// The facts about a path that are read once and shared by all the drivers.
struct Probe {
  std::filesystem::path path;  ///< Empty if only `file` is known, as for a shard within a folder.
  bool is_folder = false;
  SourcePtr file;                  ///< Null unless the path is a file.
  std::string head;                ///< The file's first bytes.
  std::vector<std::string> names;  ///< The names in the folder, sorted.
  Opening opening = Opening::eager;

  [[nodiscard]] bool has(std::string_view name) const {
    return std::ranges::binary_search(names, name);
  }

  [[nodiscard]] bool has_name_like(std::string_view start) const {
    const auto found = std::ranges::lower_bound(names, start);
    return found != names.end() && found->starts_with(start);
  }
};

Probe probe_path(const std::filesystem::path& path);

/// The entry points of one format. Only `recognises` and `open` are required.
struct Driver {
  /// Returns true even for a damaged or unfinished checkpoint, so that `open` can report the fault.
  bool (*recognises)(const Probe&);
  CheckpointPtr (*open)(const Probe&, Scope);

  /// Reads only the metadata. Set by formats that can do so more quickly than `open`.
  Metadata (*read_metadata)(const Probe&) = nullptr;

  // The remaining fields are for formats whose checkpoint is several files side by side, such as
  // TensorFlow's.

  /// Returns the existing files of the checkpoint at a path, even if other files are missing. The
  /// file without which the others are useless, such as an index, comes first.
  std::vector<std::filesystem::path> (*files)(const std::filesystem::path&) = nullptr;

  /// Edits a folder's sorted listing, replacing the files of each checkpoint with a single name.
  void (*group_names)(std::vector<std::string>&) = nullptr;
};

}  // namespace ckavg
