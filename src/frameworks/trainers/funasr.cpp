// FunASR saves model.pt.ep3 once three epochs are done, and model.pt.ep3.500 at step 500 of the
// next epoch. model.pt and model.pt.best are copies. Each file stores all the scores so far, keyed
// by those file names.

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_funasr(const Evidence& evidence) {
  return evidence.has("saved_ckpts") && evidence.has("best_step_or_epoch");
}

void read_funasr(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  // FunASR's "step" restarts at each epoch, so use "batch_total".
  facts.step = integer_at(state, "batch_total");
  std::string name = fmt::format("model.pt.ep{}", facts.epoch.value_or(0));
  if (const auto within = integer_at(state, "step_in_epoch")) name += fmt::format(".{}", *within);
  for (const std::string metric : {"val_acc", "val_loss"}) {
    // Older releases have the second spelling.
    for (const char* table : {"_step_or_epoch/", "_step_or_eoch/"}) {
      if (const auto score = stored_number(state, metric + table + name))
        facts.metrics[metric] = *score;
    }
  }
  facts.monitored = {"val_" + text_at(state, "avg_keep_nbest_models_type").value_or("acc")};
}

}  // namespace

extern const Profile kFunAsr = {
    .name = "funasr",
    .recognises = is_funasr,
    .read = read_funasr,
    .names = {{numbered, R"(model\.pt\.ep(\d+))", {epoch}},
              {numbered, R"(model\.pt\.ep(\d+)\.(\d+))", {epoch, offset}},
              {unnumbered, R"(model\.pt(\.best)?)", {}},
              {average, R"(model\.pt\.avg\d+)", {}}},
    .model_keys = {"state_dict"}};

}  // namespace ckavg
