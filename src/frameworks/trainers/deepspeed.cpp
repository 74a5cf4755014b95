// DeepSpeed saves a folder for each tag, by default global_step500, and then writes the tag into
// the run's file "latest". The script's client_state is stored beside DeepSpeed's own keys.

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

bool is_deepspeed(const Evidence& evidence) {
  return evidence.has("ds_version") && evidence.has("module");
}

// Returns what an unfinished save lacks. DeepSpeed writes the model's file first, and that file
// looks complete even without the optimizer's files.
std::string missing_deepspeed_part(const fs::path& checkpoint) {
  if (!base_name(checkpoint).starts_with("global_step") || !is_folder(checkpoint)) return "";
  const auto is_later = [](const std::string& name) {
    return name.ends_with("optim_states.pt") || name == "latest";
  };
  const bool is_complete = std::ranges::any_of(list_folder(checkpoint), is_later) ||
                           is_file(absolute_normal(checkpoint).parent_path() / "latest");
  return is_complete ? "" : "../latest";
}

// Throws for a ZeRO stage 3 model file that was given without its folder. Such a file has only an
// empty placeholder for each weight.
void check(const Checkpoint& checkpoint) {
  const auto is_placeholder = [](const Entry& entry) {
    return entry.is_under("module") && entry.tensor() != nullptr && entry.bytes() == 0;
  };
  if (checkpoint.knows_its_model() || std::ranges::none_of(checkpoint.entries, is_placeholder))
    return;
  fail(
      ErrorKind::unsupported,
      "{} is from DeepSpeed's ZeRO stage 3, and holds empty placeholders for its weights. List the "
      "folder that it is in",
      quote(checkpoint.path.native()));
}

bool has_zero_files_beside(const Checkpoint& checkpoint) {
  const auto is_optimizers = [](const std::string& name) {
    return name.ends_with("optim_states.pt");
  };
  return !checkpoint.knows_its_model() && base_name(checkpoint.path).ends_with("model_states.pt") &&
         std::ranges::any_of(list_folder(absolute_normal(checkpoint.path).parent_path()),
                             is_optimizers);
}

std::string read_deepspeed_latest(const fs::path& run) {
  return is_file(run / "latest") ? trimmed(read_small_file(run / "latest")) : "";
}

}  // namespace

extern const Profile kDeepSpeed = {.name = "deepspeed",
                                   .recognises = is_deepspeed,
                                   .names = {{numbered, R"(global_step(\d+))", {step}},
                                             {ordinary, R"(latest|zero_to_.*\.py)", {}}},
                                   .model_keys = {"module"},
                                   .without_masters = "with load_module_only=True",
                                   .missing_part = missing_deepspeed_part,
                                   .check = check,
                                   .read_latest = read_deepspeed_latest,
                                   .has_masters_beside = has_zero_files_beside};

}  // namespace ckavg
