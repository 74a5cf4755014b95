// Lightning names a checkpoint by the user's template, such as "epoch=3-val_loss=0.21.ckpt". Each
// ModelCheckpoint callback stores its state in every checkpoint, even in checkpoints that other
// callbacks write.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text.h"
#include "frameworks/conventions.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

using enum Name::Kind;

bool is_lightning(const Evidence& evidence) {
  return evidence.has("pytorch-lightning_version") ||
         (evidence.has("state_dict") && evidence.has("global_step") && evidence.has("callbacks"));
}

// Returns how many trailing components two paths share. The run may have been moved since it
// recorded `stored`, or have been trained on Windows.
size_t shared_ending(std::string stored, const std::filesystem::path& actual) {
  std::ranges::replace(stored, '\\', '/');
  const std::vector<std::string> a = split(stored, '/');
  const std::vector<std::string> b = split(actual.native(), '/');
  return static_cast<size_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first -
                             a.rbegin());
}

// Returns the step under which Lightning logged this checkpoint's scores. Loggers count the batches
// after which an optimizer stepped, which differs from the global step if there are two optimizers.
// A validation at an epoch's end is logged before the last batch is counted.
std::optional<int64_t> find_logged_step(const Json& state, const Facts& facts) {
  const Json& loop = at_path(state, "loops/fit_loop");
  const auto batches = integer_at(loop, "epoch_loop.state_dict/_batches_that_stepped");
  if (!batches || *batches < 0) return facts.step ? std::optional(*facts.step - 1) : std::nullopt;
  const bool has_ended_epoch = integer_at(loop, "epoch_progress/current/processed") > facts.epoch;
  return *batches - (has_ended_epoch ? 1 : 0);
}

std::optional<int64_t> lightning_row(const LogColumn& column, const Name& /*name*/,
                                     const Facts& facts) {
  const bool is_own = column.is_event_file || column.file_name == "metrics.csv";
  return is_own && column.has_steps ? facts.logged_step : std::nullopt;
}

void read_lightning(const Evidence& evidence, Facts& facts) {
  // NeMo 2 records NAME.ckpt, but saves the folder NAME.
  const bool lacks_suffix = evidence.format == "nemo-folder" && !evidence.name.ends_with(".ckpt");
  const std::filesystem::path path =
      resolved(evidence.path.parent_path()) / (evidence.name + (lacks_suffix ? ".ckpt" : ""));
  size_t closest = 0;
  // The key is such as "ModelCheckpoint{'monitor': 'acc', 'mode': 'max', ...}".
  for (const auto& [key, callback] : at_path(evidence.state, "callbacks").items()) {
    const std::optional<std::string> metric = text_at(callback, "monitor");
    if (!metric || !callback.contains("best_model_path")) continue;
    if (contains(key, "'mode': 'max'")) facts.directions[*metric] = Direction::maximize;
    if (contains(key, "'mode': 'min'")) facts.directions[*metric] = Direction::minimize;

    // The callback that wrote this file is the one whose best_k_models has the closest match to the
    // file's path. The score is not taken from current_score, which in last.ckpt may be from an
    // older step.
    size_t closeness = 0;
    for (const auto& [file, score] : at_path(callback, "best_k_models").items()) {
      const size_t shared = shared_ending(file, path);
      if (shared <= closeness) continue;
      closeness = shared;
      if (const auto value = number_at(score, "")) facts.metrics[*metric] = *value;
    }
    if (closeness > closest) facts.monitored.clear();
    if (closeness >= closest) facts.monitored.insert(*metric);
    closest = std::max(closest, closeness);
  }
  facts.settings += settings_at(evidence.state, {"hyper_parameters"});
  facts.logged_step = find_logged_step(evidence.state, facts);
}

}  // namespace

extern const Profile kLightning = {
    .name = "lightning",
    .recognises = is_lightning,
    .read = read_lightning,
    // A template with no number in it gains "-v1", "-v2" and so on within one training.
    // NeMo keeps an archive of one of the checkpoints beside them.
    .names = {{unnumbered, R"(\D*-v\d+\.ckpt)", {}}, {ordinary, R"(.*\.nemo)", {}}},
    .model_keys = {"state_dict"},
    .bookkeeping_keys = {"loops", "hyper_parameters", "datamodule_hyper_parameters"},
    .row_in_log = lightning_row};

}  // namespace ckavg
