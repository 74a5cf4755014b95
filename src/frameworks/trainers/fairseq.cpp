// fairseq saves checkpoint3.pt at an epoch's end and checkpoint_3_500.pt within one, and copies
// them to checkpoint_last.pt and checkpoint_best.pt. A sharded model adds each rank to the names.

#include <nlohmann/json.hpp>

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_fairseq(const Evidence& evidence) {
  return evidence.has("optimizer_history") || (evidence.has("extra_state") && evidence.has("cfg"));
}

void read_fairseq(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  facts.step = integer_at(state, "optimizer_history/-1/num_updates");

  const Json& iterator = at_path(state, "extra_state/train_iterator");
  facts.epoch = integer_at(iterator, "epoch");
  // From version 2, an iterator that has reached the end of an epoch stores the start of the next.
  if (facts.epoch > 1 && integer_at(iterator, "version") >= 2 &&
      integer_at(iterator, "iterations_in_epoch") == 0) {
    --*facts.epoch;
  }

  // fairseq's "val_loss" holds whichever metric the run was told to rank by.
  const Json& config = at_path(state, at_path(state, "cfg").is_null() ? "args" : "cfg/checkpoint");
  const std::optional<std::string> name = text_at(config, "best_checkpoint_metric");
  const std::optional<double> value = number_at(state, "extra_state/val_loss");
  if (name || value) facts.monitor(name.value_or("loss"), value);
  if (const Json& maximize = at_path(config, "maximize_best_checkpoint_metric");
      maximize.is_boolean()) {
    facts.directions[name.value_or("loss")] =
        maximize.get<bool>() ? Direction::maximize : Direction::minimize;
  }
  facts.settings += settings_at(state, {"cfg/common/seed", "cfg/optimization/lr"});
}

}  // namespace

extern const Profile kFairseq = {
    .name = "fairseq",
    .recognises = is_fairseq,
    .read = read_fairseq,
    .names = {{numbered, R"(checkpoint(\d+)(-(?:shard|rank|model_part).*)?\.pt)", {epoch, rank}},
              {numbered,
               R"(checkpoint_(\d+)_(\d+)(-(?:shard|rank|model_part).*)?\.pt)",
               {epoch, step, rank}},
              {unnumbered, R"(checkpoint\.best_(.+)_(-?\d+\.?\d*)\.pt)", {metric, score}}},
    .model_keys = {"model"}};

}  // namespace ckavg
