// Accelerator.save_state writes a model folder under any name that the script gives it. A second
// model is model_1.safetensors, which is averaged as any side file is.

#include "base/text.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

bool is_accelerate(const Evidence& evidence) {
  return is_one_of(evidence.format, {"model-folder", "trainer-folder"}) &&
         is_file(evidence.path / "random_states_0.pkl");
}

// The random states are written after the models and the optimizers.
std::string missing_accelerate_part(const std::filesystem::path& checkpoint) {
  const bool has_optimizer =
      is_file(checkpoint / "optimizer.bin") || is_folder(checkpoint / "pytorch_model_fsdp_0");
  return has_optimizer && !is_file(checkpoint / "random_states_0.pkl") ? "random_states_0.pkl" : "";
}

}  // namespace

extern const Profile kAccelerate = {
    .name = "accelerate", .recognises = is_accelerate, .missing_part = missing_accelerate_part};

}  // namespace ckavg
