#include "formats/huggingface/folder_survey.h"

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"
#include "formats/side_files.h"
#include "store/files.h"

namespace ckavg::huggingface {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

bool has(const Names& names, std::string_view name) { return std::ranges::count(names, name) > 0; }

// Returns the first of `choices` that exists, as a single file or as an index. Hugging Face's
// loaders choose in the same way.
std::optional<WeightSet> find_named(const Names& names,
                                    std::initializer_list<const char*> choices) {
  for (const std::string choice : choices) {
    if (has(names, choice)) return WeightSet{.shards = {choice}};
    if (has(names, choice + ".index.json")) return WeightSet{.index = choice + ".index.json"};
  }
  return std::nullopt;
}

// Finds weights in a folder that holds only variants. The variant "fp16", for example, is in
// model.fp16.safetensors, or has an index such as model.safetensors.index.fp16.json.
std::optional<WeightSet> find_variant(const Names& names) {
  static const Pattern index(R"((model|pytorch_model|diffusion_pytorch_model)\.(safetensors|bin))"
                             R"(\.(index\.[^.]+|[^.]+\.index)\.json)");
  static const Pattern file(
      R"((model|pytorch_model|diffusion_pytorch_model)\.(?!.*-of-)[a-z]\w*\.(safetensors|bin))");
  for (const char* format : {".safetensors", ".bin"}) {
    for (const std::string& name : names) {
      if (!contains(name, format)) continue;
      if (index.match(name)) return WeightSet{.index = name};
      if (file.match(name)) return WeightSet{.shards = {name}};
    }
  }
  return std::nullopt;
}

std::optional<WeightSet> find_plain_shards(const Names& names) {
  static const Pattern safetensors(R"([^.].*\.safetensors)");
  static const Pattern pickles(R"((?!.*_fsdp)(diffusion_)?pytorch_model.*\.bin)");
  for (const Pattern* kind : {&safetensors, &pickles}) {
    WeightSet set;
    std::ranges::copy_if(names, std::back_inserter(set.shards), [&](const std::string& name) {
      return kind->match(name) && !is_optimizer_file(name);
    });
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
  for (const auto find : {find_variant, find_plain_shards}) {
    if (const auto set = sets.empty() ? find(names) : std::nullopt) sets.push_back(*set);
  }
  for (WeightSet& set : sets) {
    set.component = component;
    if (!set.index.empty()) set.index = fs::path(component) / set.index;
    for (std::string& shard : set.shards) shard = fs::path(component) / shard;
  }
  return sets;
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

bool is_second_copy(const fs::path& file) {
  static const Pattern pickled(R"(((diffusion_)?pytorch_model|adapter_model)([-.].*)?\.bin)");
  const std::string name = file.filename().string();
  if (name.starts_with("consolidated")) return true;
  return pickled.match(name) &&
         std::ranges::any_of(list_folder(file.parent_path()), [](const std::string& other) {
           return other.ends_with(".safetensors");
         });
}

}  // namespace ckavg::huggingface
