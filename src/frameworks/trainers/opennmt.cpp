// OpenNMT-py saves NAME_step_500.pt. With save_format: safetensors that file has no weights, and
// they are in NAME_step_500.safetensors.

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_opennmt(const Evidence& evidence) {
  return evidence.has("opt") && (evidence.has("vocab") || evidence.has("generator"));
}

void read_opennmt(const Evidence& evidence, Facts& facts) {
  facts.step = integer_at(evidence.state, "optim/training_step");
  facts.settings += settings_at(evidence.state, {"opt/seed", "opt/learning_rate"});
}

}  // namespace

extern const Profile kOpenNmt = {
    .name = "opennmt-py", .recognises = is_opennmt, .read = read_opennmt};

}  // namespace ckavg
