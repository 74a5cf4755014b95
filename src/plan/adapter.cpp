#include "plan/adapter.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "engine/reduction.h"
#include "frameworks/meaning.h"
#include "frameworks/spellings.h"
#include "frameworks/tensor_names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool are_factors(const Entry* a, const Entry* b) {
  const auto is_matrix = [](const Entry* entry) {
    return entry != nullptr && entry->tensor() != nullptr && entry->tensor()->shape().size() > 1 &&
           entry->bytes() > 0;
  };
  return is_matrix(a) && is_matrix(b) && a->tensor()->shape()[0] == b->tensor()->shape()[1];
}

}  // namespace

std::vector<const Entry*> LoraModule::factors() const {
  std::vector<const Entry*> present = {a, b, middle, bias};
  std::erase(present, nullptr);
  return present;
}

Adapter::Adapter(const Checkpoint& checkpoint) : checkpoint_(&checkpoint) {
  if (std::ranges::none_of(checkpoint.entries, is_lora_factor, &Entry::name)) return;
  std::unordered_map<std::string_view, const Entry*> entries;
  for (const Entry& entry : checkpoint.entries) {
    if (entry.role == Role::weight) entries.emplace(entry.name, &entry);
  }
  const auto find = [&](const std::string& name) {
    const auto entry = entries.find(name);
    return entry == entries.end() ? nullptr : entry->second;
  };
  for (const Entry& entry : checkpoint.entries) {
    const std::optional<lora::Names> names = lora::names_beside(entry.name);
    if (!names || !are_factors(find(names->a), find(names->b))) continue;
    by_first_factor_.emplace(find(names->a), modules_.size());
    modules_.push_back({names->module, find(names->a), find(names->b), find(names->middle),
                        find(names->bias), find(names->alpha)});
  }
}

const LoraModule* Adapter::module_with(const Entry& a) const {
  const auto found = by_first_factor_.find(&a);
  return found == by_first_factor_.end() ? nullptr : &modules_[found->second];
}

double Adapter::scale_of(const LoraModule& module) {
  if (module.alpha != nullptr) return read_alpha(module) / static_cast<double>(module.rank());
  return config_of(module).scale_of(module.name, module.rank());
}

const lora::Config& Adapter::config_of(const LoraModule& module) {
  const fs::path name = config_name_for(*module.a);
  if (const auto known = configs_.find(name); known != configs_.end()) return known->second;
  const fs::path file = folder_of(*checkpoint_) / name;
  if (!is_file(file)) {
    fail(ErrorKind::unsupported,
         "--lora exact needs each adapter's scale, but {} has no alpha for {}, and there is no {}",
         quote(checkpoint_->path.native()), quote(module.name), quote(file.native()));
  }
  return configs_.try_emplace(name, file).first->second;
}

bool is_adapter(const Checkpoint& checkpoint) {
  const auto is_factor = [](const Entry& entry) {
    return entry.role == Role::weight && is_adapter_factor(entry.name);
  };
  return std::ranges::any_of(checkpoint.entries, is_factor) ||
         (checkpoint.knows_its_model() && is_folder(checkpoint.path) &&
          is_file(checkpoint.path / lora::kConfigFile) &&
          !is_file(checkpoint.path / "config.json"));
}

void refuse_base_beside_adapter(std::span<const CheckpointPtr> inputs) {
  const auto holds_factors = [](const CheckpointPtr& input) {
    return std::ranges::any_of(input->entries, is_lora_factor, &Entry::name);
  };
  const auto adapter = std::ranges::find_if(inputs, holds_factors);
  if (adapter == inputs.end()) return;
  const auto model = std::ranges::find_if_not(inputs, holds_factors);
  if (model == inputs.end()) return;
  // A checkpoint may hold a whole model as well as an adapter's factors. Such a checkpoint shares
  // names with the plain model, and is not refused.
  std::unordered_set<std::string> names;
  for (const Entry& entry : (*adapter)->entries) names.insert(unwrapped_name(entry.name));
  const auto is_shared = [&](const Entry& entry) {
    return names.contains(unwrapped_name(entry.name));
  };
  if (std::ranges::any_of((*model)->entries, is_shared)) return;
  fail(ErrorKind::mismatch,
       "{} is an adapter, and {} is a whole model\n  To merge the adapter into that model, list "
       "only "
       "the adapter, and add --base {}",
       quote((*adapter)->path.native()), quote((*model)->path.native()),
       shell_word((*model)->path.native()));
}

double read_alpha(const LoraModule& module) {
  const Tensor* tensor = module.alpha->tensor();
  if (tensor == nullptr || volume(tensor->shape()) != 1 ||
      (family_of(tensor->dtype()) != Family::real &&
       family_of(tensor->dtype()) != Family::integer)) {
    fail(ErrorKind::corrupt, "{} is not one number", quote(module.alpha->name));
  }
  double alpha = 0;
  reduce_samples(std::vector{Region::whole({tensor})},
                 [&](size_t /*region*/, std::span<const Numbers> read) { alpha = read[0][0]; });
  return alpha;
}

fs::path config_name_for(const Entry& entry) {
  if (entry.path.empty()) return lora::kConfigFile;
  const fs::path container = entry.name.substr(0, entry.path.front().end);
  switch (entry.path.front().kind) {
    case Segment::Kind::component: return container / lora::kConfigFile;
    case Segment::Kind::file: return container.parent_path() / lora::kConfigFile;
    default: return lora::kConfigFile;
  }
}

void check_trained_tokens(std::span<const CheckpointPtr> inputs, size_t donor,
                          const MatchedSet& set) {
  for (size_t item = 0; item < set.items.size(); ++item) {
    if (!is_trained_tokens(set.items[item].name)) continue;
    const auto tokens_of = [&](size_t i) {
      return lora::trained_tokens(folder_of(*inputs[i]) /
                                  config_name_for(*set.counterparts[item][i]));
    };
    const std::string own = tokens_of(donor);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string other = tokens_of(i);
      if (own.empty() || other.empty() || own == other) continue;
      fail(ErrorKind::mismatch,
           "the rows of {} belong to the tokens {} in {}, but to {} in {}\n  Merge the adapters "
           "into their base with --base, or keep the donor's rows with --exclude "
           "trainable_tokens",
           quote(set.items[item].name), quote(own), quote(inputs[donor]->path.native()),
           quote(other), quote(inputs[i]->path.native()));
    }
  }
}

}  // namespace ckavg
