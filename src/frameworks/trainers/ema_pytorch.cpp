// ema-pytorch's PostHocEMA keeps several averages of a model, and saves the state dict of each as
// INDEX.STEP.pt. It casts the whole state dict to float16, including the step, so only the name has
// the exact step.

#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

std::optional<Pattern::Groups> numbers_in(const std::string& name) {
  static const Pattern snapshot(R"((\d+)\.(\d+)\.pt)");
  return snapshot.match(name);
}

bool is_ema_pytorch(const Evidence& evidence) {
  return evidence.has("initted") && evidence.has("step") && numbers_in(evidence.name);
}

void read_ema_pytorch(const Evidence& evidence, Facts& facts) {
  if (const auto numbers = numbers_in(evidence.name)) {
    facts.snapshot_of = parse_integer(numbers->front());
    facts.step = parse_integer(numbers->back());
  }
}

}  // namespace

extern const Profile kEmaPytorch = {.name = "ema-pytorch",
                                    .recognises = is_ema_pytorch,
                                    .read = read_ema_pytorch,
                                    .model_keys = {"ema_model"},
                                    .is_flat = true};

}  // namespace ckavg
