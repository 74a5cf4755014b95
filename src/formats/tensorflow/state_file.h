// The file called "checkpoint" in a run, in protobuf's text format:
//
//   model_checkpoint_path: "ckpt-3"
//   all_model_checkpoint_paths: "ckpt-2"
//   all_model_checkpoint_paths: "ckpt-3"
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::tensorflow {

constexpr const char* kStateFile = "checkpoint";

/// Base names only. A folder in the file may be that of the original of a copied run, so the
/// checkpoints are always looked for beside it.
struct RunState {
  std::string latest;
  std::vector<std::string> all;
};

RunState parse_state(std::string_view text);

/// Empty if the folder has no such file.
RunState read_state(const std::filesystem::path& folder);

std::string state_naming(std::string_view prefix);

}  // namespace ckavg::tensorflow
