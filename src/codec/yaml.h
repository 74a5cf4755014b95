// YAML as data, for the files in which trainers note a checkpoint's step and scores.
#pragma once

#include <filesystem>
#include <string_view>

#include "codec/json.h"

namespace ckavg {

/// Which aliases to expand. Expansion must be bounded, because nested aliases grow exponentially.
enum class Aliases : uint8_t {
  of_scalars,  ///< An alias of a list, a mapping or a long string becomes null.
  all,         ///< Expands every alias, and throws if the copies exceed 64 KiB.
};

/// Parses the first document in `text`. Tags are ignored, so no object is constructed and no code
/// runs.
Json parse_yaml(std::string_view text, Aliases aliases = Aliases::of_scalars);

/// Reads a file that must hold a YAML mapping. Errors name the file.
Json read_yaml_mapping(const std::filesystem::path& path);

}  // namespace ckavg
