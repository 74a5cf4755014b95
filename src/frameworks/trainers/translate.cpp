// pytorch/translate, which is built on fairseq. It names a checkpoint by the epoch and by the batch
// within it.

#include <nlohmann/json.hpp>

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_translate(const Evidence& evidence) {
  const Json& extra = at_path(evidence.state, "extra_state");
  return extra.contains("tune_eval") || extra.contains("batch_offset");
}

void read_translate(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  facts.step = integer_at(state, "optimizer_history/-1/num_updates");
  facts.epoch = integer_at(state, "extra_state/epoch");
  if (const auto loss = stored_number(state, "extra_state/tune_eval/loss")) {
    facts.monitor("tune_loss", loss);
  }
  if (const auto perplexity = stored_number(state, "extra_state/tune_eval/perplexity")) {
    facts.metrics["tune_perplexity"] = *perplexity;
  }
}

}  // namespace

extern const Profile kTranslate = {
    .name = "translate",
    .recognises = is_translate,
    .read = read_translate,
    .names = {{numbered, R"(checkpoint(\d+)(?:_(\d+)|_end)?\.pt)", {epoch, offset}}},
    .model_keys = {"model"}};

}  // namespace ckavg
