// icefall saves epoch-3.pt and checkpoint-500.pt. Its "model_avg" is the mean of the weights over
// all of training so far. From two such means, icefall's recipes compute the mean over the interval
// between them.

#include "frameworks/profile.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

bool is_icefall(const Evidence& evidence) { return evidence.has("batch_idx_train"); }

void read_icefall(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  facts.step = integer_at(state, "batch_idx_train");
  // The mean is updated every `average_period` batches, so round the step down to a multiple.
  if (const auto period = integer_at(state, "average_period"); facts.step && period > 0) {
    facts.steps_in_mean = *facts.step / *period * *period;
  }
  // Discard the conventional metrics, since icefall also stores its settings at the top level. The
  // only loss that it stores is the best so far, which is this checkpoint's own loss only in the
  // epoch that set it.
  facts.metrics.clear();
  const bool is_best = facts.epoch && integer_at(state, "best_valid_epoch") == facts.epoch;
  facts.monitor("valid_loss", is_best ? number_at(state, "best_valid_loss") : std::nullopt);
}

}  // namespace

extern const Profile kIcefall = {
    .name = "icefall",
    .recognises = is_icefall,
    .read = read_icefall,
    // A bad-model file is a dump that each rank writes when the gradient scale dips.
    .names = {{numbered, R"(epoch-(\d+)\.pt)", {epoch}},
              {numbered, R"(checkpoint-(\d+)\.pt)", {step}},
              {ordinary, R"(bad-model.*\.pt|batch-.*\.pt|pretrained.*\.pt)", {}}},
    .model_keys = {"model"},
    .running_mean_key = "model_avg",
    .bookkeeping_keys = {"model_avg"}};

}  // namespace ckavg
