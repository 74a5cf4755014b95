// Lightning names a checkpoint by the user's template, such as "epoch=3-val_loss=0.21.ckpt". Each
// ModelCheckpoint callback stores its state in every checkpoint, also in those of the others.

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

// How many names at the ends of two paths are the same. The run may have been moved since it stored
// one of them, or have been trained on Windows.
size_t shared_ending(std::string stored, const std::filesystem::path& actual) {
  std::ranges::replace(stored, '\\', '/');
  const std::vector<std::string> a = split(stored, '/');
  const std::vector<std::string> b = split(actual.native(), '/');
  return static_cast<size_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first -
                             a.rbegin());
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

    // The callback that wrote this file is the one that remembers the most of its path. The score
    // is not taken from current_score, which in last.ckpt may be that of an older step.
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
    .bookkeeping_keys = {"loops", "hyper_parameters", "datamodule_hyper_parameters"}};

}  // namespace ckavg
