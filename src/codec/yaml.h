// YAML as data, for the files in which trainers note a checkpoint's step and scores.
#pragma once

#include <filesystem>
#include <string_view>

#include "codec/json.h"

namespace ckavg {

/// Aliases of aliases can stand for no end of data.
enum class Aliases : uint8_t {
  of_scalars,  ///< An alias of a list, a mapping or a long text gives null.
  all,         ///< The file is refused if its aliases stand for more than 64 KiB.
};

/// The first document. Tags are ignored, so nothing is built or run.
Json parse_yaml(std::string_view text, Aliases aliases = Aliases::of_scalars);

/// The mapping that a file holds. Errors name the file.
Json read_yaml_mapping(const std::filesystem::path& path);

}  // namespace ckavg
