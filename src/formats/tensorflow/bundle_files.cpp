#include "formats/tensorflow/bundle_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/pattern.h"
#include "store/files.h"

namespace ckavg::tensorflow {

namespace fs = std::filesystem;

fs::path with_suffix(const fs::path& prefix, std::string_view suffix) {
  return prefix.native() + std::string(suffix);
}

fs::path folder_of(const fs::path& prefix) {
  return prefix.has_parent_path() ? prefix.parent_path() : ".";
}

std::string shard_suffix(uint64_t shard, uint64_t count) {
  return fmt::format(".data-{:05}-of-{:05}", shard, count);
}

std::optional<std::string> prefix_of(std::string_view name) {
  static const Pattern part(R"((.+)\.(?:index|meta|data-\d{5}-of-\d{5}))");
  const std::optional<Pattern::Groups> groups = part.match(name);
  return groups ? std::optional(groups->front()) : std::nullopt;
}

std::optional<fs::path> find_prefix(const fs::path& path) {
  if (is_folder(path)) {
    std::vector<std::string> names = list_folder(path);
    std::erase_if(names, [](const std::string& name) { return !name.ends_with(".index"); });
    return names.size() == 1 ? find_prefix(path / names.front()) : std::nullopt;
  }
  if (!is_file(path)) {
    return is_file(with_suffix(path, ".index")) ? std::optional(path) : std::nullopt;
  }
  const std::optional<std::string> name = prefix_of(path.filename().native());
  if (!name) return std::nullopt;
  // Other programs use the suffix .index too, so a bundle must have both an index and data.
  const std::vector<fs::path> files = files_of(path.parent_path() / *name);
  if (files.size() < 2 || files.front().extension() != ".index") return std::nullopt;
  return path.parent_path() / *name;
}

std::vector<fs::path> files_of(const fs::path& prefix) {
  std::vector<fs::path> files;
  if (!is_folder(folder_of(prefix))) return files;
  const std::string stem = prefix.filename().string();
  for (const std::string& name : list_folder(folder_of(prefix))) {
    if (!name.starts_with(stem) || prefix_of(name) != stem) continue;
    files.push_back(prefix.parent_path() / name);
  }
  std::ranges::stable_partition(
      files, [](const fs::path& file) { return !file.extension().native().starts_with(".data"); });
  return files;
}

}  // namespace ckavg::tensorflow
