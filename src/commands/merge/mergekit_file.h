#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "recipe/recipe.h"

namespace ckavg::mergekit {

/// A parsed mergekit YAML file.
struct File {
  Method method = Method::mean;

  /// For a method that needs no base, the model whose layout the output gets.
  std::filesystem::path base;

  std::vector<std::filesystem::path> inputs;
  std::string dtype;
  std::shared_ptr<MergeScript> script;

  /// The end of the slice's layer_range, if the file has a slice. Must equal the model's number of
  /// layers.
  std::optional<int64_t> layers;

  std::vector<std::string> filters;  ///< Each filter should be a substring of some tensor's name.
  Diagnostics warnings;
};

/// Parses the mergekit file at `path`. Throws an error that names the file and the key for anything
/// that ckavg cannot do as mergekit does.
File read_file(const std::filesystem::path& path);

}  // namespace ckavg::mergekit
