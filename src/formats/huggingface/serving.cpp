#include "formats/huggingface/serving.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <map>

#include "base/pattern.h"
#include "base/text.h"
#include "formats/huggingface/config_edits.h"
#include "formats/safetensors/safetensors_file.h"
#include "formats/side_files.h"
#include "store/files.h"

namespace ckavg::huggingface {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplatesFolder = "additional_chat_templates";

// The predicates below take a file's path relative to the model's folder.

bool is_record_of_training(const fs::path& path) {
  static const Pattern records(
      R"((trainer_state|fsdp_config|\w+_results)\.json|zero_to_.*|events\.out\.tfevents\..*|latest|)"
      R"((training_args|scheduler|scaler|rng_state|random_states|sampler)(_\d+)?\.(bin|pt|pth|pkl))");
  return records.match(path.filename().native()) || is_optimizer_file(path.native());
}

bool is_description(const fs::path& path) {
  static const Pattern describing(
      R"((?!ckavg\.json|.*\.index\.).*\.(json|txt|model|jinja|tiktoken|py|spm|codes))");
  return describing.match(path.filename().native()) && !is_record_of_training(path);
}

bool is_chat_template(const fs::path& path) {
  return path.native().starts_with("chat_template.") || path.parent_path() == kTemplatesFolder;
}

bool is_vocabulary(const fs::path& path) {
  static const Pattern names(R"((tokenizer|tekken|vocab)\.(json|txt)|[^/]*\.(model|tiktoken|spm))");
  return names.match(path.native()).has_value();
}

bool is_of_tokenizer(const fs::path& path) {
  return is_vocabulary(path) ||
         is_one_of(path.native(), {"tokenizer_config.json", "special_tokens_map.json",
                                   "added_tokens.json", "merges.txt"});
}

bool is_pipeline(const fs::path& folder) {
  return is_file(folder / "model_index.json") || is_file(folder / "modules.json");
}

// Returns the paths that may belong to the description: the folder's own files, its chat templates
// and, for a pipeline, the files of its components.
std::vector<std::string> list_described(const fs::path& folder) {
  const bool has_components = is_pipeline(folder);
  std::vector<std::string> paths;
  for (const std::string& name : list_folder(folder)) {
    if (is_file(folder / name)) {
      paths.push_back(name);
    } else if ((has_components || name == kTemplatesFolder) && !name.starts_with('.') &&
               is_folder(folder / name) && !is_separate_checkpoint(folder / name)) {
      for (const std::string& inner : list_folder(folder / name)) {
        if (is_file(folder / name / inner)) paths.push_back(fs::path(name) / inner);
      }
    }
  }
  return paths;
}

// Returns the stem of the weight file's name that the loader for the config in `folder` expects.
std::string stem_for(const fs::path& folder) {
  if (folder.empty()) return "model";
  if (describes_adapter(folder)) {
    const bool is_of_mlx =
        read_json_if_sound(folder / "adapter_config.json").contains("fine_tune_type");
    return is_of_mlx ? "adapters" : "adapter_model";
  }
  const bool is_of_diffusers =
      read_json_if_sound(folder / "config.json").contains("_diffusers_version");
  return is_of_diffusers ? "diffusion_pytorch_model" : "model";
}

void add_shards(std::span<const NamedValue> weights, const fs::path& stem, uint64_t max_shard_size,
                const std::string& provenance, Layout& layout) {
  std::vector<std::vector<NamedValue>> shards(1);
  uint64_t filled = 0;
  uint64_t total = 0;
  for (const NamedValue& weight : weights) {
    if (filled > 0 && filled + weight.value->bytes() > max_shard_size) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(weight);
    filled += weight.value->bytes();
    total += weight.value->bytes();
  }

  std::map<std::string, std::string> weight_map;
  for (size_t i = 0; i < shards.size(); ++i) {
    OutputFile& file =
        layout.files.emplace_back(safetensors::lay_out_weights(shards[i], provenance));
    file.name = shards.size() == 1 ? stem.native() + ".safetensors"
                                   : fmt::format("{}-{:05}-of-{:05}.safetensors", stem.native(),
                                                 i + 1, shards.size());
    for (const NamedValue& weight : shards[i])
      weight_map[weight.name] = fs::path(file.name).filename();
  }
  if (shards.size() == 1) return;
  const Json index = {{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}};
  layout.files.push_back(
      OutputFile::of_bytes(stem.native() + ".safetensors.index.json", index.dump(2) + '\n'));
}

bool has_computed_ranges(const OutputFile& file) {
  return std::ranges::any_of(file.ranges, [](const Range& range) {
    return std::holds_alternative<Elements>(range.content);
  });
}

// Reports weights that were left out as merely passed over. A folder that is only for serving needs
// no other copy of the weights.
void downgrade_weights_left_out(Layout& layout) {
  Diagnostics rest;
  for (const Diagnostic& diagnostic : layout.diagnostics) {
    if (diagnostic.code == name_of(Code::weights_left_out)) {
      rest.add(Code::passed_over, "{}", diagnostic.message);
    } else {
      rest.add(diagnostic);
    }
  }
  layout.diagnostics = std::move(rest);
}

}  // namespace

bool describes_adapter(const fs::path& folder) {
  return !folder.empty() && is_file(folder / "adapter_config.json") &&
         !is_file(folder / "config.json");
}

std::vector<OutputFile> copy_description(const fs::path& folder, std::optional<DType> cast) {
  std::vector<OutputFile> copies;
  if (!is_file(folder / "config.json") && !describes_adapter(folder) && !is_pipeline(folder))
    return copies;
  for (const std::string& name : list_described(folder)) {
    if (!is_description(name)) continue;
    if (fs::path(name).filename() == "config.json" && cast) {
      read_json_object(folder / name);  // Text that is not JSON cannot be edited safely.
      copies.push_back(
          OutputFile::of_bytes(name, with_dtype(read_small_file(folder / name), *cast)));
    } else {
      copies.push_back(copy_side_file(folder, name));
    }
  }
  return copies;
}

Layout lay_out_weights(std::span<const NamedValue> weights, const fs::path& folder,
                       uint64_t max_shard_size, const Changes& changes) {
  std::vector<std::string> subfolders;
  if (!folder.empty() && is_pipeline(folder)) subfolders = list_folder(folder);
  std::erase_if(subfolders, [&](const std::string& name) { return !is_folder(folder / name); });
  std::map<std::string, std::vector<NamedValue>> by_component;
  for (const auto& [name, value] : weights) {
    const std::string first = name.substr(0, name.find('.'));
    if (first != name && std::ranges::count(subfolders, first) > 0) {
      by_component[first].push_back({name.substr(first.size() + 1), value});
    } else {
      by_component[""].push_back({name, value});
    }
  }
  Layout layout;
  for (const auto& [component, own] : by_component) {
    const fs::path place = component.empty() ? folder : folder / component;
    add_shards(own, fs::path(component) / stem_for(place),
               describes_adapter(place) ? std::numeric_limits<uint64_t>::max() : max_shard_size,
               changes.provenance, layout);
  }
  if (!folder.empty())
    std::ranges::move(copy_description(folder, changes.cast), std::back_inserter(layout.files));
  return layout;
}

void keep_only_for_inference(Layout& layout) {
  std::erase_if(layout.files, [](const OutputFile& file) {
    const bool is_weights =
        is_weight_file(fs::path(file.name).filename().native()) || has_computed_ranges(file);
    return !is_weights && !is_description(file.name);
  });
  downgrade_weights_left_out(layout);
}

void remove_past_of_base(Layout& layout) {
  std::erase_if(layout.files, [](const OutputFile& file) {
    return is_record_of_training(file.name) || file.name.starts_with("adapter_model.") ||
           file.name == "adapter_config.json";
  });
  downgrade_weights_left_out(layout);
}

bool has_tokenizer(const fs::path& folder) {
  return std::ranges::any_of(list_folder(folder), is_vocabulary);
}

void replace_tokenizer(Layout& layout, const fs::path& folder) {
  const std::vector<std::string> paths = list_described(folder);
  const bool has_vocabulary = std::ranges::any_of(paths, is_vocabulary);
  // A template may also be in tokenizer_config.json. A template file left in the layout would
  // override the new template there, so such files must go too.
  const bool has_template =
      std::ranges::any_of(paths, is_chat_template) ||
      (has_vocabulary &&
       read_json_if_sound(folder / "tokenizer_config.json").contains("chat_template"));
  const auto is_replaced = [&](const std::string& path) {
    return (has_vocabulary && is_of_tokenizer(path)) || (has_template && is_chat_template(path));
  };
  std::erase_if(layout.files, [&](const OutputFile& file) { return is_replaced(file.name); });
  for (const std::string& path : paths) {
    if (is_replaced(path)) layout.files.push_back(copy_side_file(folder, path));
  }
}

}  // namespace ckavg::huggingface
