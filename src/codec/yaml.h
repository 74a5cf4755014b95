// YAML as data, for the files in which trainers note a checkpoint's step and scores.
#pragma once

#include <filesystem>
#include <string_view>

#include "codec/json.h"

namespace ckavg {

/// The first document. Tags are ignored, so nothing is built or run. An alias of anything but a
/// plain value gives null, since aliases of aliases can stand for no end of data.
Json parse_yaml(std::string_view text);

/// The mapping that a file holds. Errors name the file.
Json read_yaml_mapping(const std::filesystem::path& path);

}  // namespace ckavg
