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

/// The checkpoints that a state file lists, as base names only. In a copied run, the file's paths
/// may still point to the original folder, so checkpoints are always looked up beside the state
/// file.
struct RunState {
  std::string latest;
  std::vector<std::string> all;
};

RunState parse_state(std::string_view text);

/// Reads the folder's state file. Returns an empty state if there is none.
RunState read_state(const std::filesystem::path& folder);

/// Returns the text of a state file that lists `prefix` as the only checkpoint.
std::string state_naming(std::string_view prefix);

}  // namespace ckavg::tensorflow
