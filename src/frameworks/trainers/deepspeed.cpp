// One of DeepSpeed's model_states files, named on its own. At ZeRO stage 3 it holds an empty
// placeholder for each parameter, and the weights are spread over the optimizer's files.

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool recognises(const Evidence& evidence) {
  return evidence.has("ds_version") && evidence.has("module");
}

void check(const Checkpoint& checkpoint) {
  const auto is_placeholder = [](const Entry& entry) {
    return entry.is_under("module") && entry.tensor() != nullptr && entry.bytes() == 0;
  };
  if (std::ranges::none_of(checkpoint.entries, is_placeholder)) return;
  fail(ErrorKind::unsupported,
       "{} is from DeepSpeed's ZeRO stage 3, and holds empty placeholders for its weights. Convert "
       "each checkpoint with zero_to_fp32.py, and average those",
       quote(checkpoint.path.native()));
}

}  // namespace

extern const Profile kDeepSpeed = {
    .name = "deepspeed", .recognises = recognises, .model_keys = {"module"}, .check = check};

}  // namespace ckavg
