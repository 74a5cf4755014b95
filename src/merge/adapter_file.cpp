#include "merge/adapter_file.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/meaning.h"
#include "frameworks/tensor_names.h"
#include "plan/adapter.h"
#include "store/files.h"

namespace ckavg::merging {
namespace {

std::string without_wrappers(const std::string& path) {
  static const Pattern wrappers(
      R"(\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$))");
  return wrappers.replace(path, "");
}

std::string without_peft_prefix(const std::string& name) {
  static const Pattern prefix(R"(^(.*?\.)?base_model\.model\.)");
  return prefix.replace(name, "");
}

// Returns the field of Module that a name's ending stands for, or null for a bias of the first
// factor.
const Entry* Module::* role_of(const std::string& word, const std::string& last) {
  if (is_one_of(word, {"lora_magnitude_vector", "m"})) return &Module::magnitudes;
  if (word == "alpha") return &Module::alpha;
  const bool is_first = word.ends_with('A') || word.ends_with("_a") || word.ends_with("down");
  if (last == ".bias") return is_first ? nullptr : &Module::bias;
  return is_first ? &Module::a : &Module::b;
}

}  // namespace

std::string Module::plain_path() const { return without_wrappers(path); }

Factor Module::input_side() const {
  return {
      .from = a->tensor(), .step = is_of_mlx ? rank() : 1, .rank_step = is_of_mlx ? 1 : inputs()};
}

Factor Module::output_side() const {
  return {
      .from = b->tensor(), .step = is_of_mlx ? 1 : rank(), .rank_step = is_of_mlx ? outputs() : 1};
}

AdapterFile::AdapterFile(const Source& adapter) : source(adapter) {
  read_config();
  sort_tensors();
  for (const Module& module : modules) check_module(module);
  if (has_default_scales()) check_one_rank_for_each_component();
}

void AdapterFile::read_config() {
  if (source.items.empty())
    fail(ErrorKind::corrupt, "the adapter {} holds no tensors", source.label());
  const Checkpoint& checkpoint = source.checkpoint;
  config_file_ =
      folder_of(checkpoint) / config_name_for(checkpoint.entries[source.items.front().entry]);
  if (!is_file(config_file_)) {
    read_diffusers_config();
    return;
  }
  config = read_json_object(config_file_);
  if (!config.contains("lora_parameters") || config.contains("peft_type"))
    scales_.emplace(config_file_, lora::Config::Purpose::merging);
}

void AdapterFile::read_diffusers_config() {
  const std::filesystem::path& path = source.checkpoint.path;
  const std::filesystem::path file = is_folder(path) ? path / lora::kDiffusersFile : path;
  if (!is_file(file)) return;
  const Metadata metadata = file == path ? source.checkpoint.metadata : read_metadata(file);
  diffusers_scales_ = lora::DiffusersScales::of(file, metadata.state ? *metadata.state : Json());
  if (diffusers_scales_) config_file_ = file;
}

bool AdapterFile::has_default_scales() const {
  return diffusers_scales_ && !diffusers_scales_->are_recorded();
}

// With no config, diffusers takes the rank of a component's first module for every module's alpha.
// Which module is first depends on diffusers' order of loading.
void AdapterFile::check_one_rank_for_each_component() const {
  std::map<std::string, const Module*> firsts;
  for (const Module& module : modules) {
    const std::string component = module.path.substr(0, module.path.find('.'));
    const Module& first = *firsts.emplace(component, &module).first->second;
    if (first.rank() == module.rank() || module.alpha != nullptr) continue;
    fail(ErrorKind::unsupported,
         "{} and {} of {} differ in rank, and the file records no scales. Save the adapter with "
         "its lora_adapter_metadata",
         quote(first.a->name), quote(module.a->name), source.label());
  }
}

void AdapterFile::sort_tensors() {
  static const Pattern of_module(
      R"((.+)\.(lora_(?:embedding_)?[AB]|lora_[ab]|lora(?:[._]|_linear_layer\.)(?:down|up)|)"
      R"(lora_magnitude_vector|m|alpha))"
      R"((?:\.default)?(\.weight|\.bias)?)");
  static const Pattern of_tokens(R"((.+)\.trainable_tokens_delta(?:\.default)?)");
  std::set<std::string> adapted;  // The paths that have a factor.
  for (const Weights::Item& item : source.items) {
    const auto groups = of_module.match(without_peft_prefix(item.name));
    if (groups && groups->at(1).starts_with("lora")) adapted.insert(groups->front());
  }
  std::map<std::string, size_t> numbers;  // Each module's index in `modules`, by path.
  for (const auto& [spelled, index] : source.items) {
    const std::string name = without_peft_prefix(spelled);
    const Entry& entry = source.checkpoint.entries[index];
    const auto groups = of_module.match(name);
    const auto role = groups && adapted.contains(groups->front())
                          ? role_of(groups->at(1), groups->at(2))
                          : nullptr;
    if (const auto tokens = of_tokens.match(name)) {
      trained_tokens.push_back({without_wrappers(tokens->front()), index});
    } else if (groups && role != nullptr) {
      const auto [number, is_new] = numbers.emplace(groups->front(), modules.size());
      Module& module =
          is_new ? modules.emplace_back(Module{groups->front()}) : modules[number->second];
      if (const Entry* before = std::exchange(module.*role, &entry)) {
        fail(ErrorKind::mismatch,
             "{} and {} of {} are for one module. Choose one adapter with --key, or list its own "
             "file",
             quote(before->name), quote(entry.name), source.label());
      }
      module.is_embedding = module.is_embedding || contains(groups->at(1), "embedding");
      module.is_of_mlx = module.is_of_mlx || groups->at(1) == "lora_a";
    } else if (is_adapter_factor(name) || is_dora_magnitude(name) || contains(name, ".lora_")) {
      fail(ErrorKind::unsupported,
           "{} of {} is no part of a plain LoRA or DoRA, so --base cannot merge it. Merge the "
           "adapter with the tool that trained it",
           quote(entry.name), source.label());
    } else {
      whole_tensors.push_back({without_wrappers(name), index});
    }
  }
}

void AdapterFile::check_module(const Module& module) const {
  for (const Entry* entry : {module.a, module.b, module.bias, module.magnitudes}) {
    if (entry == nullptr) continue;
    if (module.a == nullptr || module.b == nullptr) {
      fail(ErrorKind::corrupt, "{} has {}, but not both factors of that module", source.label(),
           quote(entry->name));
    }
    if (entry->tensor() == nullptr || family_of(entry->tensor()->dtype()) != Family::real ||
        entry->bytes() == 0) {
      fail(ErrorKind::unsupported,
           "{} of {} holds no floating numbers. If a sharded trainer saved it, gather it first",
           quote(entry->name), source.label());
    }
  }
  if (module.a == nullptr)
    fail(ErrorKind::corrupt, "{} has no factors for {}", source.label(), quote(module.path));
  const Shape& a = module.a->tensor()->shape();
  const Shape& b = module.b->tensor()->shape();
  const bool are_matrices =
      a.size() >= 2 && b.size() >= 2 && (!module.is_of_mlx || (a.size() == 2 && b.size() == 2));
  if (!are_matrices || volume(b) != module.outputs() * module.rank() ||
      b[module.is_of_mlx ? 0 : 1] != module.rank()) {
    fail(ErrorKind::unsupported,
         "{} is {} and {} is {} in {}, so they are not the factors of one matrix. Is the module a "
         "grouped convolution?",
         quote(module.a->name), to_string(a), quote(module.b->name), to_string(b), source.label());
  }
  const bool needs_magnitudes =
      at_path(config, "use_dora") == true || at_path(config, "fine_tune_type") == "dora";
  if (needs_magnitudes && module.magnitudes == nullptr) {
    fail(ErrorKind::corrupt, "{} says that the adapter is DoRA, but {} has no magnitudes",
         quote(config_file_.native()), quote(module.a->name));
  }
}

double AdapterFile::scale_of(const Module& module, const std::string& name, uint64_t rank) const {
  std::optional<double> scale;
  if (module.alpha != nullptr) {
    scale = read_alpha({.alpha = module.alpha}) / static_cast<double>(rank);
  } else if (module.is_of_mlx) {
    scale = number_at(config, "lora_parameters/scale");
    if (const auto stated = number_at(config, "lora_parameters/rank");
        stated && *stated != static_cast<double>(rank)) {
      fail(ErrorKind::mismatch, "{} gives the rank {}, but {} has {}", quote(config_file_.native()),
           *stated, quote(module.a->name), rank);
    }
  } else if (module.path.starts_with("lora_") || has_default_scales()) {
    scale = 1;
  } else if (diffusers_scales_) {
    scale = diffusers_scales_->scale_of(name, rank);
  } else if (scales_) {
    scale = scales_->scale_of(name, rank);
  }
  if (!scale || !(std::abs(*scale) < 1e9)) {
    fail(ErrorKind::unsupported, "nothing gives a scale for {} of {}. It should be in {}",
         quote(module.a->name), source.label(), quote(config_file_.native()));
  }
  return *scale;
}

bool AdapterFile::is_older_than(int64_t minor, int64_t patch) const {
  std::vector<int64_t> version;
  for (const std::string& part : split(text_at(config, "peft_version").value_or("0"), '.'))
    version.push_back(parse_integer(part).value_or(0));
  version.resize(3);
  return version < std::vector<int64_t>{0, minor, patch};
}

bool AdapterFile::has_own_copy_of(const std::string& name) const {
  const std::string module = name.substr(0, name.rfind('.'));
  return std::ranges::any_of(at_path(config, "modules_to_save"), [&](const Json& saved) {
    return saved.is_string() && module.ends_with(saved.get<std::string>());
  });
}

}  // namespace ckavg::merging
