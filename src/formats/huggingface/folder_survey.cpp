#include "formats/huggingface/folder_survey.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "io/input_file.h"
#include "io/staging.h"
#include "model/provenance.h"

namespace ckavg::huggingface {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

bool has(const Names& names, std::string_view name) { return std::ranges::count(names, name) > 0; }

std::string within(const std::string& folder, const std::string& name) {
  return folder.empty() ? name : folder + '/' + name;
}

// A trainer's output folder holds the final model, and beside it the run's checkpoints.
bool is_separate_checkpoint(const fs::path& folder) {
  static const Pattern numbered(
      R"((checkpoint|ckpt|step|global_step|epoch|iter|version)[-_=]?\d+.*)");
  return numbered.match(folder.filename().native()) || is_file(folder / "trainer_state.json") ||
         is_file(folder / kProvenanceFile);
}

// The first of `choices` that is there, whole or by index. That is how the loaders choose.
std::optional<WeightSet> find_named(const Names& names,
                                    std::initializer_list<const char*> choices) {
  for (const std::string choice : choices) {
    if (has(names, choice)) return WeightSet{.shards = {choice}};
    if (has(names, choice + ".index.json")) return WeightSet{.index = choice + ".index.json"};
  }
  return std::nullopt;
}

std::optional<WeightSet> find_plain_shards(const Names& names) {
  static const Pattern safetensors(R"([^.].*\.safetensors)");
  static const Pattern pickles(R"((diffusion_)?pytorch_model.*\.bin)");
  for (const Pattern* kind : {&safetensors, &pickles}) {
    WeightSet set;
    std::ranges::copy_if(names, std::back_inserter(set.shards),
                         [&](const std::string& name) { return kind->match(name).has_value(); });
    if (!set.shards.empty()) return set;
  }
  return std::nullopt;
}

std::vector<WeightSet> find_component(const fs::path& root, const std::string& component) {
  const Names names = list_folder(root / component);
  std::vector<WeightSet> sets;
  for (const auto& set :
       {find_named(names, {"model.safetensors", "pytorch_model.bin",
                           "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"}),
        find_named(names, {"adapter_model.safetensors", "adapter_model.bin"})}) {
    if (set) sets.push_back(*set);
  }
  if (const auto set = sets.empty() ? find_plain_shards(names) : std::nullopt) sets.push_back(*set);
  for (WeightSet& set : sets) {
    set.component = component;
    if (!set.index.empty()) set.index = within(component, set.index);
    for (std::string& shard : set.shards) shard = within(component, shard);
  }
  return sets;
}

void list_files(const fs::path& root, const std::string& folder, Names& files, int depth = 0) {
  if (depth > 16)
    fail(ErrorKind::unsupported, "{} nests too deeply. Is a link a loop?", quote(folder));
  for (const std::string& name : list_folder(root / folder)) {
    const std::string path = within(folder, name);
    if (!is_folder(root / path)) {
      files.push_back(path);
    } else if (is_separate_checkpoint(root / path)) {
      files.push_back(path + '/');
    } else if (!is_one_of(name, {".git", ".cache", ".huggingface"}) && !is_staging_name(name)) {
      list_files(root, path, files, depth + 1);
    }
  }
}

}  // namespace

std::vector<WeightSet> find_weights(const fs::path& folder) {
  std::vector<WeightSet> sets = find_component(folder, "");
  const Names names = list_folder(folder);
  // These mark a diffusers pipeline, a sentence-transformers model and an accelerate checkpoint.
  const bool composite = has(names, "model_index.json") || has(names, "modules.json") ||
                         has(names, "optimizer.bin") || has(names, "scheduler.bin");
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (name.starts_with('.') || !is_folder(path) || is_separate_checkpoint(path)) continue;
    const bool named_adapter =
        is_file(path / "adapter_config.json") &&
        (has(names, "adapter_config.json") || has(names, "trainer_state.json"));
    if (composite || named_adapter) {
      std::ranges::copy(find_component(folder, name), std::back_inserter(sets));
    }
  }
  return sets;
}

SideFiles find_side_files(const fs::path& folder, const Names& used) {
  Names files;
  list_files(folder, "", files);
  const std::set<std::string> is_used(used.begin(), used.end());
  SideFiles side;
  for (const std::string& path : files) {
    if (is_used.contains(path) || path == kProvenanceFile) continue;
    // DeepSpeed's "latest" points to a folder of weights, which a resumed run would load instead.
    const bool stale = path.ends_with('/') || path == "latest" || contains(path, "_fsdp") ||
                       is_weight_file(fs::path(path).filename().native());
    (stale ? side.stale : side.copied).push_back(path);
  }
  return side;
}

bool is_weight_file(std::string_view name) {
  // A trainer's state has the suffixes of the second line too, so there the name must say so.
  static const Pattern weights(
      R"(.*\.(safetensors|ckpt|h5|keras|msgpack|onnx|onnx_data|ot|gguf|tflite|mlmodel|distcp|pb))"
      R"((\.index.*\.json)?|.*\.(index|data-\d+-of-\d+)|)"
      R"((.*(model|weight|consolidated|ckpt)|ema|checkpoint).*\.(bin|pt|pth|npz)(\.index.*\.json)?)");
  return weights.match(name) && !is_optimizer_file(name);
}

bool is_optimizer_file(std::string_view name) {
  static const Pattern optimizer(R"((.*[-_])?optimizer([-_.].*)?\.(pt|bin)(_\d+)?)");
  return optimizer.match(name).has_value();
}

}  // namespace ckavg::huggingface
