// YOLOv5 and Ultralytics pickle whole modules, and load "ema" wherever it is not None. When
// training ends, last.pt and best.pt are stripped: the EMA moves to "model", and the epoch becomes
// -1.

#include "frameworks/conventions.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_yolo(const Evidence& evidence) { return evidence.has("best_fitness"); }

void read_yolo(const Evidence& evidence, Facts& facts) {
  const Json& state = evidence.state;
  if (const auto fitness = number_at(state, "train_metrics/fitness"))
    facts.monitor("fitness", fitness);
  facts.settings += settings_at(state, {"train_args/seed", "train_args/lr0", "opt/seed"});
}

}  // namespace

extern const Profile kYolo = {.name = "yolo",
                              .recognises = is_yolo,
                              .read = read_yolo,
                              .model_keys = {"model", "ema"},
                              .preferred_key = "ema",
                              .label_paths = {"model/names", "ema/names"}};

}  // namespace ckavg
