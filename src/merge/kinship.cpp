#include "merge/kinship.h"

#include <algorithm>

#include "base/text.h"
#include "frameworks/meaning.h"
#include "plan/belonging.h"
#include "plan/tensor_sets.h"
#include "store/files.h"

namespace ckavg::merging {
namespace {

// Reports the differences in meaning between two checkpoints, except those that a merge handles. A
// merge unties a head where needed, and applies each adapter's own settings, so two adapters'
// configs need agree only on the base.
void compare_pair(const Checkpoint& first, const Checkpoint& second, Diagnostics& found) {
  for (const Diagnostic& difference : compare_meanings(first, second)) {
    const bool is_of_settings = contains(difference.message, "adapter_config.json") &&
                                !contains(difference.message, "base_model_name_or_path");
    if (!is_of_settings &&
        !is_one_of(difference.code, {name_of(Code::lora_scaling), name_of(Code::tied_head)}))
      found.add(difference);
  }
}

// Adds a note if the adapter's config names a different base. That name may be a path on another
// machine, or a quantised copy, so the name is only a hint.
void note_other_base(const Checkpoint& base, const Checkpoint& adapter, Diagnostics& found) {
  const Json config = read_json_if_sound(folder_of(adapter) / "adapter_config.json");
  const std::string stated = text_at(config, "base_model_name_or_path").value_or("");
  const std::string own = base_name(base.path);
  if (stated.empty() || contains(lowercase(stated), lowercase(own.substr(0, own.find('@')))))
    return;
  found.add(Code::merged,
            "the adapter was trained from {}. ckavg cannot tell whether {} has the same weights",
            quote(stated), quote(base.path.native()));
}

void warn_of_other_sets(const Checkpoint& checkpoint, const Weights& merged, bool is_base,
                        Diagnostics& found) {
  std::vector<bool> is_merged(checkpoint.entries.size());
  for (const Weights::Item& item : merged.items) is_merged[item.entry] = true;
  std::vector<std::string> keys;
  for (const ClassifiedSet& set : classify(checkpoint).sets) {
    // The side files of a published model are other copies of the same model.
    const auto is_settled = [&](size_t i) {
      return is_merged[i] || (is_base && checkpoint.entries[i].is_in_side_file());
    };
    if (set.role == Role::weight && std::ranges::none_of(set.entries, is_settled))
      keys.push_back(set.key);
  }
  if (keys.empty()) return;
  found.add(Code::weights_not_averaged,
            "{} also has weights under {}, which are not merged. If those are the ones that you "
            "want, name them with --key",
            quote(checkpoint.path.native()), quote_some(keys));
}

// Returns the tensors that have the same shape in the base and in all the whole models. In each
// list, the base's tensor comes first.
std::vector<Counterparts> shared_tensors(const BaseModel& base,
                                         const std::vector<const Variant*>& models) {
  std::vector<Counterparts> shared;
  for (size_t place = 0; place < base.places.size(); ++place) {
    const ValuePtr& own = base.places[place].value;
    if (!own || !base.places[place].entry || family_of(own->dtype) != Family::real) continue;
    Counterparts tensors = {std::get<Copy>(own->op).from};
    for (const Variant* variant : models) {
      const ValuePtr value = base.value_in(*variant, place);
      const auto* copy = std::get_if<Copy>(&value->op);
      if (copy != nullptr && value->shape == own->shape) tensors.push_back(copy->from);
    }
    if (tensors.size() == models.size() + 1) shared.push_back(std::move(tensors));
  }
  return shared;
}

}  // namespace

std::vector<std::optional<double>> check_inputs_match_base(const BaseModel& base,
                                                           std::span<const Ingredient> inputs,
                                                           std::span<const Variant> variants,
                                                           const Recipe& recipe,
                                                           Diagnostics& found) {
  const Ingredient& first = inputs.front();
  std::vector<const Variant*> models;
  std::vector<std::string> paths = {base.checkpoint.path};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [model, adapter] = inputs[i];
    compare_pair(base.checkpoint, model ? *model : *adapter, found);
    if (i > 0 && model && first.model) compare_pair(*first.model, *model, found);
    if (i > 0 && !model && !first.model) compare_pair(*first.adapter, *adapter, found);
    if (!model) note_other_base(base.checkpoint, *adapter, found);
    if (!model) continue;
    models.push_back(&variants[i]);
    paths.push_back(model->path);
  }
  if (recipe.tensors.keys.empty()) {
    const Checkpoint& own = first.model ? *first.model : *first.adapter;
    warn_of_other_sets(own, weights_to_merge(own, {}), false, found);
    warn_of_other_sets(base.checkpoint, base.weights, true, found);
  }

  std::vector<std::optional<double>> distances(inputs.size());
  if (models.empty()) return distances;
  const std::vector<std::optional<double>> measured =
      check_distances(paths, 0, shared_tensors(base, models), false, found);
  for (size_t i = 0, next = 1; i < inputs.size(); ++i) {
    if (inputs[i].model) distances[i] = measured[next++];
  }
  return distances;
}

}  // namespace ckavg::merging
