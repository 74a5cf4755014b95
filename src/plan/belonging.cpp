#include "plan/belonging.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/meaning.h"

namespace ckavg {
namespace {

// The means of the model's tensors, with a tie counted once.
std::vector<const Value*> distinct_values(const Plan& plan) {
  std::vector<const Value*> values;
  std::unordered_set<const Value*> seen;
  for (const Weights::Item& item : plan.weights.items) {
    const Value* value = plan.values[item.entry].get();
    if (value != nullptr && !value->join && value->factors.empty() && !value->allows_nan &&
        seen.insert(value).second)
      values.push_back(value);
  }
  return values;
}

// Two values come from one tensor of some input only if another input has them apart.
void check_ties(std::span<const CheckpointPtr> inputs, const std::vector<const Value*>& values,
                Diagnostics& found) {
  for (size_t tied = 0; tied < inputs.size(); ++tied) {
    std::unordered_map<const Record*, const Value*> by_record;
    for (const Value* value : values) {
      const Tensor& tensor = *value->sources[tied];
      if (tensor.bytes() == 0) continue;
      const Value* twin =
          by_record.emplace(tensor.pieces().front().record.get(), value).first->second;
      if (twin == value || twin->sources[tied]->identity() != tensor.identity()) continue;
      for (size_t other = 0; other < inputs.size(); ++other) {
        if (same_contents(*twin->sources[other], *value->sources[other])) continue;
        found.add(
            Code::tied_head,
            "{} and {} are one tensor in {}, but differ in {}. Their means differ too, so a model "
            "that ties them will lose one",
            quote(twin->name), quote(value->name), quote(inputs[tied]->path.native()),
            quote(inputs[other]->path.native()));
        return;
      }
    }
  }
}

void check_distances(std::span<const CheckpointPtr> inputs, size_t donor,
                     const std::vector<const Value*>& values, Plan& plan) {
  std::vector<Counterparts> tensors;
  for (const Value* value : values) tensors.push_back(value->sources);
  std::vector<std::string> unrelated;
  std::vector<std::string> diverged;
  double cosine = -1;
  for (const InputDistance& measured : measure_distances(tensors, inputs.size(), donor)) {
    const std::string& path = inputs[plan.distances.size()]->path.native();
    plan.distances.push_back(measured.distance);
    if (measured.has_diverged) diverged.push_back(path);
    if (!measured.is_unrelated) continue;
    unrelated.push_back(path);
    cosine = std::max(cosine, measured.cosine);
  }
  if (!unrelated.empty()) {
    plan.diagnostics.add(
        Code::unrelated,
        "the weights of {} have next to nothing in common with those of {} (a cosine of {:.2f}), "
        "as when two trainings start from different initialisations. Their mean is no useful model",
        quote_some(unrelated), quote(inputs[donor]->path.native()), cosine);
  }
  if (!diverged.empty()) {
    plan.diagnostics.add(
        Code::diverged,
        "the weights of {} are far from those of the other inputs. Did training diverge there?",
        quote_some(diverged));
  }
}

}  // namespace

void warn_if_unrelated(std::span<const CheckpointPtr> inputs, size_t donor, Plan& plan) {
  for (const CheckpointPtr& input : inputs) {
    if (input == inputs[donor]) continue;
    for (const Diagnostic& difference : compare_meanings(*inputs[donor], *input)) {
      // A config that is written anew has taken the scales into account.
      if (plan.texts.empty() || difference.code != name_of(Code::lora_scaling))
        plan.diagnostics.add(difference);
    }
  }
  const std::vector<const Value*> values = distinct_values(plan);
  check_ties(inputs, values, plan.diagnostics);
  check_distances(inputs, donor, values, plan);
}

}  // namespace ckavg
