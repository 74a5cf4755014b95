// BasicSR saves the generator as net_g_5000.pth, with the weights under "params" and their EMA,
// which inference loads, under "params_ema". The discriminator, net_d, is needed only to go on
// training.

#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_basicsr(const Evidence& evidence) {
  return evidence.has("params_ema") ||
         (evidence.has("params") && evidence.name.starts_with("net_"));
}

}  // namespace

extern const Profile kBasicSr = {.name = "basicsr",
                                 .recognises = is_basicsr,
                                 .names = {{numbered, R"(net_g_(\d+)\.pth)", {step}},
                                           {unnumbered, R"(net_g_latest\.pth)", {}},
                                           {ordinary, R"(net_d_.*\.pth)", {}}},
                                 .model_keys = {"params", "params_ema"},
                                 .preferred_key = "params_ema"};

}  // namespace ckavg
