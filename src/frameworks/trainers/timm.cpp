// timm's train.py saves checkpoint-3.pth.tar by epoch, with copies called last and model_best. Its
// loader takes the EMA of the weights wherever there is one.

#include <nlohmann/json.hpp>

#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_timm(const Evidence& evidence) {
  return evidence.has("state_dict_ema") ||
         (evidence.has("arch") && (evidence.has("version") || evidence.has("metric")));
}

void read_timm(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  const std::optional<std::string> named = text_at(state, "args/eval_metric");
  // With nothing to validate on, it stores the training loss, whatever eval_metric says.
  const std::string name =
      text_at(state, "args/val_split") == "" ? "loss" : named.value_or("metric");
  facts.monitor(name, number_at(state, "metric"));
  if (named) facts.directions[name] = name == "loss" ? Direction::minimize : Direction::maximize;
}

}  // namespace

extern const Profile kTimm = {.name = "timm",
                              .recognises = is_timm,
                              .read = read_timm,
                              .names = {{numbered, R"(checkpoint-(\d+)\.pth\.tar)", {epoch}},
                                        {ordinary, R"(recovery-.*|tmp\.pth\.tar)", {}}},
                              .model_keys = {"state_dict"},
                              .preferred_key = "state_dict_ema"};

}  // namespace ckavg
