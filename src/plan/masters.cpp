#include "plan/masters.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "frameworks/profile.h"
#include "frameworks/tensor_names.h"

namespace ckavg {
namespace {

using Means = std::unordered_map<std::string_view, Value>;

// Adds an input's master weights to the sums. Returns the reason if that is impossible, and
// otherwise an empty string.
std::string add_sources(const Checkpoint& input, Means& means) {
  size_t found = 0;
  for (const Entry& entry : input.entries) {
    if (!is_master_weight(entry)) continue;
    const auto mean = means.find(entry.name);
    const Tensor* tensor = entry.tensor();
    // Some optimizers store only the low 16 bits of each master weight, as integers.
    if (tensor == nullptr || family_of(tensor->dtype()) != Family::real) {
      return fmt::format("{} is not stored as floating numbers", quote(entry.name));
    }
    if (mean == means.end() || mean->second.shape != tensor->shape()) {
      return fmt::format("the inputs lay out {} differently", quote(entry.name));
    }
    std::get<Sum>(mean->second.op).from.push_back(tensor);
    ++found;
  }
  return found == means.size() ? ""
                               : fmt::format("{} lacks some of them", quote(input.path.native()));
}

}  // namespace

bool keeps_masters(const Checkpoint& donor, const Recipe& recipe) {
  return !recipe.output.drop_optimizer && std::ranges::any_of(donor.entries, is_master_weight);
}

void add_masters(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                 const Recipe& recipe, const std::shared_ptr<const Arithmetic>& arithmetic,
                 Plan& plan) {
  if (inputs.size() == 1) return;
  const Profile& profile = recognise(donor.path, donor.metadata);
  if (!recipe.output.drop_optimizer && profile.has_masters_beside != nullptr &&
      profile.has_masters_beside(donor)) {
    plan.diagnostics.add(Code::master_weights,
                         "the optimizer's master weights are in other files beside {}, and are not "
                         "averaged. So a resume would undo the average. List the folders in place "
                         "of the files, or resume {}",
                         quote(donor.path.native()), profile.without_masters);
  }
  if (!keeps_masters(donor, recipe)) return;
  Means means;
  std::vector<size_t> wanted;
  for (size_t i = 0; i < donor.entries.size(); ++i) {
    const Entry& entry = donor.entries[i];
    if (!is_master_weight(entry)) continue;
    if (!plan.values[i]) wanted.push_back(i);
    // The padding in a flat vector of master weights is never initialised, so NaN is allowed.
    means[entry.name] = {
        .name = entry.name,
        .dtype = entry.tensor() != nullptr ? entry.tensor()->dtype() : DType::float32,
        .shape = entry.tensor() != nullptr ? entry.tensor()->shape() : Shape(),
        .op = Sum{.how = arithmetic},
        .allows_nan = true};
  }
  if (wanted.empty()) return;

  std::string obstacle = recipe.tensors.are_chosen() ? "only some tensors were asked for" : "";
  if (!recipe.merging.is_one_sum()) obstacle = "the tensors are merged one by one";
  for (const CheckpointPtr& input : inputs) {
    if (obstacle.empty()) obstacle = add_sources(*input, means);
  }
  if (obstacle.empty()) {
    for (const size_t i : wanted)
      plan.values[i] = std::make_shared<Value>(means.at(donor.entries[i].name));
    return;
  }
  plan.diagnostics.add(Code::master_weights,
                       "the optimizer's master weights stay the donor's, because {}. So a resume "
                       "would undo the average. Resume {}",
                       obstacle, profile.without_masters);
}

}  // namespace ckavg
