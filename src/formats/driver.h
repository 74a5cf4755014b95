// What a format gives to the table in open.cpp. A driver knows how bytes hold tensors, and nothing
// of what they mean to a trainer.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

/// A first look at a path, which all the drivers share.
struct Probe {
  std::filesystem::path path;  ///< Empty where there is only `file`, as for a folder's shard.
  bool is_folder = false;
  SourcePtr file;                  ///< Null unless it is a file.
  std::string head;                ///< The file's first bytes.
  std::vector<std::string> names;  ///< Those in the folder, sorted.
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

/// Only the first two are required.
struct Driver {
  /// True also for one that is damaged or unfinished, of which `open` then says so.
  bool (*recognises)(const Probe&);
  CheckpointPtr (*open)(const Probe&, Scope);

  /// For a format that can give its metadata more quickly than by opening it.
  Metadata (*read_metadata)(const Probe&) = nullptr;

  // The rest is for a format whose checkpoint is several files side by side.

  /// Those that exist of the checkpoint at a path, even if some are gone. The one without which the
  /// others are of no use comes first.
  std::vector<std::filesystem::path> (*files)(const std::filesystem::path&) = nullptr;

  /// In a folder's sorted names, puts each checkpoint's one name in the place of its files'.
  void (*group_names)(std::vector<std::string>&) = nullptr;
};

}  // namespace ckavg
