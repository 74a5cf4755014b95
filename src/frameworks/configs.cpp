#include "frameworks/configs.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "frameworks/conventions.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAdaptersBase = "base_model_name_or_path";

// Keys that cannot change what the weights compute, or whose differences show elsewhere: in the
// tensors' shapes, or in the comparisons of labels, tokens and LoRA's scales in meaning.cpp.
bool is_harmless(const std::string& key) {
  static const Pattern harmless(
      // How the file came to be.
      "^_|version|(^|_)(name|path|dir|file|id|ids|date|time|revision|commit|device|dtype|cache|"
      "seed)($|_)|"
      "auto_map|architectures|task|problem_type|inference_mode|unsloth|"
      // How the model was trained.
      "drop|(^|_)(lr|init|initializer|initialize|loss|grad|gradient|batch|warmup|decay|resume|aux|"
      "augment|smoothing|compile|jitter|coef|optim|optimizer|scheduler|checkpointing|pretrained)($|"
      "_)|"
      "learning_rate|epoch|(^|_)(steps?|iters?)$|^mask_|pretraining_tp|"
      // How it is run or decodes.
      "^(output|return|forced|suppress|begin|length|repetition|no_repeat|early|do|top|max|min)_|"
      "temperature|num_beam|implementation|flash|torchscript|use_bfloat16|^is_training|"
      // What is compared elsewhere.
      "label|vocab_size|tie_word_embeddings|^r$|rank_pattern|alpha_pattern|lora_alpha|use_rslora|"
      "target_(modules|parameters)|exclude_modules|modules_to_save|layers_(to_transform|pattern)|"
      "trainable_token|quantization_config|finetuning");
  return key != kAdaptersBase && harmless.occurs_in(lowercase(key.substr(0, 200)));
}

// Returns a model's bare name, since one model may be named by a path on one machine and by its
// repository on another.
std::string model_named(const Json& name) {
  if (!name.is_string()) return "";
  static const Pattern last_name(
      R"((?:.*models--[^/]*?--([^/]+)/snapshots/.*|(?:.*[/\\])?([^/\\]+)[/\\]*))");
  const auto groups = last_name.match(lowercase(name.get<std::string>().substr(0, 1000)));
  return groups ? join(*groups, "") : "";
}

// Appends a description of each differing key to `found`. Ignores a key that only one config has,
// since a newer library writes more of its defaults.
void add_differences(const Json& a, const Json& b, const std::string& prefix,
                     std::vector<std::string>& found) {
  for (const auto& [key, value] : a.items()) {
    const auto other = b.find(key);
    if (other == b.end() || *other == value || is_harmless(key)) continue;
    if (value.is_object() && other->is_object()) {
      add_differences(value, *other, prefix + key + '.', found);
      continue;
    }
    if (key == kAdaptersBase && (model_named(value).empty() || model_named(*other).empty() ||
                                 model_named(value) == model_named(*other))) {
      continue;
    }
    const auto shown = [](const Json& setting) {
      return printable(to_text(setting).substr(0, 60));
    };
    found.push_back(
        fmt::format("{} ({} and {})", quote(prefix + key), shown(value), shown(*other)));
  }
}

// Reports the differences between two configs: as a warning if `is_of_model`, and otherwise as a
// note, since a config of the whole training has many settings that change at a resume.
void compare_configs(const Json& a, const Json& b, bool is_of_model, const std::string& where,
                     const Checkpoint& donor, const Checkpoint& other, Diagnostics& found) {
  constexpr size_t kMostShown = 6;
  if (!a.is_object() || !b.is_object()) return;
  std::vector<std::string> keys;
  add_differences(a, b, "", keys);
  if (keys.empty()) return;
  if (keys.size() > kMostShown) {
    const size_t more = keys.size() - kMostShown;
    keys.resize(kMostShown);
    keys.push_back(fmt::format("and {} more", more));
  }
  found.add(is_of_model ? Code::configs_differ : Code::settings_differ,
            "{} and {} differ in {}: {}. The output has the donor's settings{}",
            quote(donor.path.native()), quote(other.path.native()), quote(where), join(keys, ", "),
            is_of_model ? ", which the other input's weights were not trained for" : "");
}

Json read_config(const fs::path& file) {
  if (file.extension() == ".json") return read_json_if_sound(file);
  try {
    return read_yaml_mapping(file);
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return {};
  }
}

}  // namespace

Diagnostics compare_config_files(const fs::path& own, const fs::path& others,
                                 const Checkpoint& donor, const Checkpoint& other) {
  Diagnostics found;
  for (const char* name : {"config.json", "adapter_config.json", "model_config.json",
                           "model_config.yaml", "params.json", "config.yaml", "hparams.yaml"}) {
    if (!is_file(own / name) || !is_file(others / name) ||
        have_same_bytes(own / name, others / name))
      continue;
    const bool is_of_model = !is_one_of(name, {"config.yaml", "hparams.yaml"});
    compare_configs(read_config(own / name), read_config(others / name), is_of_model, name, donor,
                    other, found);
  }
  return found;
}

Diagnostics compare_stored_configs(const Checkpoint& donor, const Checkpoint& other) {
  Diagnostics found;
  const Json& own = *donor.metadata.state;
  // Skip known frameworks. Their settings change at a resume, and each profile puts the settings
  // that matter into `Facts::settings`.
  if (!own.is_object() || recognise(donor.path, donor.metadata).is_known()) return found;
  for (const auto& [key, config] : own.items()) {
    if (!names_config(key)) continue;
    const Json& others = at_path(*other.metadata.state, key);
    const bool has_model = at_path(config, "model").is_object();
    compare_configs(at_path(config, has_model ? "model" : ""),
                    at_path(others, has_model ? "model" : ""),
                    has_model || contains(lowercase(key), "model"), key, donor, other, found);
  }
  return found;
}

}  // namespace ckavg
