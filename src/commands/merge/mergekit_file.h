#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "recipe/recipe.h"

namespace ckavg::mergekit {

/// What a mergekit file asks for.
struct File {
  Method method = Method::mean;
  std::filesystem::path base;  ///< For a method with no base, the model that gives the layout.
  std::vector<std::filesystem::path> inputs;
  std::string dtype;
  std::shared_ptr<MergeScript> script;

  std::optional<int64_t> layers;     ///< The end of a slice, which must be the end of the model.
  std::vector<std::string> filters;  ///< Each should be a part of some tensor's name.
  Diagnostics warnings;
};

/// Throws an error that names the file and the key, for anything that ckavg would not do as
/// mergekit does.
File read_file(const std::filesystem::path& path);

}  // namespace ckavg::mergekit
