#include "plan/belonging.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/meaning.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

// A tensor of the model that is a sum over all the inputs.
struct Mean {
  const std::string& name;
  const Counterparts& tensors;
};

// Returns the model's tensors that are sums over all the inputs. Tied names share one value, and
// are listed once.
std::vector<Mean> distinct_means(const Plan& plan, size_t input_count) {
  std::vector<Mean> means;
  std::unordered_set<const Value*> seen;
  for (const Weights::Item& item : plan.weights.items) {
    const Value* value = plan.values[item.entry].get();
    if (value == nullptr || value->allows_nan || !seen.insert(value).second) continue;
    const auto* sum = std::get_if<Sum>(&value->op);
    if (sum != nullptr && sum->from.size() == input_count)
      means.push_back({value->name, sum->from});
  }
  return means;
}

// Warns if two names are tied in one input but hold different numbers in another.
void check_ties(std::span<const CheckpointPtr> inputs, const std::vector<Mean>& means,
                Diagnostics& found) {
  for (size_t tied = 0; tied < inputs.size(); ++tied) {
    std::unordered_map<const Record*, const Mean*> by_record;
    for (const Mean& mean : means) {
      const Tensor& tensor = *mean.tensors[tied];
      if (tensor.bytes() == 0) continue;
      const Mean* twin = by_record.emplace(tensor.first_piece().record.get(), &mean).first->second;
      if (twin == &mean || twin->tensors[tied]->identity() != tensor.identity()) continue;
      for (size_t other = 0; other < inputs.size(); ++other) {
        if (same_contents(*twin->tensors[other], *mean.tensors[other])) continue;
        found.add(
            Code::tied_head,
            "{} and {} are one tensor in {}, but differ in {}. Their means differ too, so a model "
            "that ties them will lose one",
            quote(twin->name), quote(mean.name), quote(inputs[tied]->path.native()),
            quote(inputs[other]->path.native()));
        return;
      }
    }
  }
}

// For a checkpoint that is a folder of several files, returns the names of the files that hold
// weights, except the main file.
std::set<std::string> parts_of(const Checkpoint& input) {
  std::set<std::string> parts;
  for (const Entry& entry : input.entries) {
    if (looks_like_weight(entry) && !entry.path.empty() &&
        entry.path.front().kind == Segment::Kind::part)
      parts.insert(entry.name.substr(0, entry.path.front().end));
  }
  return parts;
}

// Warns if the donor lacks a file of weights that `other` has. The output has only the donor's
// files, and the newest checkpoint may be half written.
void check_parts(const Checkpoint& donor, const Checkpoint& other, Diagnostics& found) {
  std::vector<std::string> lacking;
  std::ranges::set_difference(parts_of(other), parts_of(donor), std::back_inserter(lacking));
  if (lacking.empty()) return;
  found.add(Code::weights_left_out,
            "the output lacks {}, which the donor {} does not have. Did its save finish?",
            quote_some(lacking), quote(donor.path.native()));
}

}  // namespace

std::vector<std::optional<double>> check_distances(const std::vector<std::string>& paths,
                                                   size_t donor,
                                                   std::span<const Counterparts> tensors,
                                                   bool is_one_run, Diagnostics& found) {
  std::vector<std::optional<double>> distances;
  std::vector<std::string> unrelated;
  std::vector<std::string> diverged;
  double cosine = -1;
  for (const InputDistance& measured :
       measure_distances(tensors, paths.size(), donor, is_one_run)) {
    const std::string& path = paths[distances.size()];
    distances.push_back(measured.distance);
    if (measured.has_diverged) diverged.push_back(path);
    if (!measured.is_unrelated) continue;
    unrelated.push_back(path);
    cosine = std::max(cosine, measured.cosine);
  }
  if (!unrelated.empty()) {
    found.add(
        Code::unrelated,
        "the weights of {} have next to nothing in common with those of {} (a cosine of {:.2f}), "
        "as when two trainings start from different initialisations. Their mean is no useful model",
        quote_some(unrelated), quote(paths[donor]), cosine);
  }
  if (!diverged.empty()) {
    found.add(
        Code::diverged,
        "the weights of {} are far from those of the other inputs. Did training diverge there?",
        quote_some(diverged));
  }
  return distances;
}

void warn_if_unrelated(std::span<const CheckpointPtr> inputs, size_t donor, bool is_one_run,
                       Plan& plan) {
  for (const CheckpointPtr& input : inputs) {
    if (input == inputs[donor]) continue;
    check_parts(*inputs[donor], *input, plan.diagnostics);
    for (const Diagnostic& difference : compare_meanings(*inputs[donor], *input)) {
      // A config that --lora exact has rewritten already accounts for the inputs' different scales.
      if (plan.texts.empty() || difference.code != name_of(Code::lora_scaling))
        plan.diagnostics.add(difference);
    }
  }
  const std::vector<Mean> means = distinct_means(plan, inputs.size());
  check_ties(inputs, means, plan.diagnostics);
  std::vector<std::string> paths;
  for (const CheckpointPtr& input : inputs) paths.push_back(input->path);
  std::vector<Counterparts> tensors;
  for (const Mean& mean : means) tensors.push_back(mean.tensors);
  plan.distances = check_distances(paths, donor, tensors, is_one_run, plan.diagnostics);
}

}  // namespace ckavg
