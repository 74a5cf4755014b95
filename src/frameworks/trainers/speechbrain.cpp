// SpeechBrain saves a folder, CKPT+ and then the time or any name. Its CKPT.yaml has the time of
// the save, which is what SpeechBrain orders by, and whatever scores the recipe passes.

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "codec/yaml.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

using enum Name::Kind;

void read_speechbrain(const Evidence& evidence, Facts& facts) {
  for (const auto& [name, value] : evidence.state.items()) {
    if (value.is_number() && !is_one_of(name, {"unixtime", "epoch", "step", "optimizer_step"})) {
      facts.metrics[name] = value.get<double>();
    }
  }
  facts.saved_at = number_at(evidence.state, "unixtime");
  // These two objects are saved as text.
  if (const auto counter = evidence.path / "counter.ckpt"; !facts.epoch && is_file(counter)) {
    facts.epoch = parse_integer(trimmed(read_small_file(counter)));
  }
  if (const auto brain = evidence.path / "brain.ckpt"; is_file(brain)) {
    facts.step = integer_at(read_yaml_mapping(brain), "optimizer_step");
  }
}

}  // namespace

extern const Profile kSpeechBrain = {
    .name = "speechbrain",
    .recognises = [](const Evidence& evidence) { return evidence.format == "speechbrain"; },
    .read = read_speechbrain,
    .names = {{unnumbered, R"(CKPT\+.*)", {}}}};

}  // namespace ckavg
