// A folder as save_pretrained writes it: weights in one file or in shards, perhaps an index that
// maps names to shards, and side files such as the config and the tokenizer. A pipeline has one
// such subfolder for each component.
#pragma once

#include "formats/driver.h"

namespace ckavg::huggingface {

inline constexpr Format kFormat = {.name = "model-folder"};

extern const Driver kDriver;

/// Opens the folder as if it lacked the files and subfolders that another format has `claimed`.
CheckpointPtr open_without(const std::filesystem::path& folder,
                           const std::vector<std::string>& claimed);

}  // namespace ckavg::huggingface
