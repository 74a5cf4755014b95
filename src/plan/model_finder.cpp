#include "plan/model_finder.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

bool has_key(const Checkpoint& input, const std::string& key) {
  return std::ranges::any_of(input.entries,
                             [&](const Entry& entry) { return entry.is_under(key); });
}

// Returns the set that is most likely the model. A mismatch in the model is an error, but a
// mismatch in another set is only a warning. So the best choice is a state dict that all the inputs
// have, and that contains no other set. Among such sets, the first with more than half the size of
// the largest set wins, since scripts save the model before its copies.
const ClassifiedSet& likeliest_model(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                                     const std::vector<const ClassifiedSet*>& sets) {
  constexpr size_t kMostConsidered = 32;
  const auto bytes_of = [&](const ClassifiedSet* set) {
    uint64_t bytes = 0;
    for (const size_t i : set->entries) bytes += donor.entries[i].bytes();
    return bytes;
  };
  const std::span<const ClassifiedSet* const> first(sets.data(),
                                                    std::min(sets.size(), kMostConsidered));
  const uint64_t most = bytes_of(std::ranges::max(first, {}, bytes_of));
  return *std::ranges::max(first, {}, [&](const ClassifiedSet* set) {
    const Entry& entry = donor.entries[set->entries.front()];
    const auto has_it = [&](const CheckpointPtr& input) { return has_key(*input, set->key); };
    const auto is_inside = [&](const ClassifiedSet* other) {
      return other != set && is_within_key(other->key, set->key);
    };
    const bool has_names = entry.name != set->key && !entry.path.empty() &&
                           entry.path.back().kind != Segment::Kind::list;
    return std::tuple(std::ranges::all_of(inputs, has_it), has_names,
                      std::ranges::none_of(sets, is_inside), 2 * bytes_of(set) > most);
  });
}

}  // namespace

ModelFinder::ModelFinder(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                         const Classification& classes, const Recipe::Tensors& options,
                         AveragedSets sets)
    : options_(options) {
  if (!options.keys.empty() || options.imitates_tool) return;
  strays_.insert(classes.strays_in_model.begin(), classes.strays_in_model.end());
  if (donor.knows_its_model() || std::ranges::any_of(classes.sets, &ClassifiedSet::is_model))
    return;
  std::vector<const ClassifiedSet*> candidates;
  for (const ClassifiedSet& set : classes.sets) {
    if (set.role == Role::weight) candidates.push_back(&set);
  }
  const auto is_aside = [&](const ClassifiedSet* set) {
    return donor.entries[set->entries.front()].is_in_side_file();
  };
  if (!std::ranges::all_of(candidates, is_aside)) std::erase_if(candidates, is_aside);
  if (candidates.empty()) return;
  const bool is_bare = std::ranges::all_of(candidates, [&](const ClassifiedSet* set) {
    return donor.entries[set->entries.front()].is_under("");
  });
  is_one_of_several_ = candidates.size() > 1 && !is_bare;
  if (is_one_of_several_ && sets != AveragedSets::all)
    in_file(donor.path.native(), [&] { ask_for_key(classes.weight_keys()); });
  guessed_keys_ = {is_bare ? "" : likeliest_model(inputs, donor, candidates).key};
  for (const ClassifiedSet& set : classes.sets) {
    if (set.role == Role::weight) continue;
    for (const size_t i : set.entries) {
      if (donor.entries[i].is_under(guessed_keys_.front())) strays_.insert(donor.entries[i].name);
    }
  }
}

Weights ModelFinder::in(const Checkpoint& input) const {
  const bool follows_donor = !guessed_keys_.empty() && has_key(input, guessed_keys_.front());
  Weights weights = find_weights(input, follows_donor ? guessed_keys_ : options_.keys);
  std::erase_if(weights.items, [&](const Weights::Item& item) {
    return !strays_.empty() && strays_.contains(input.entries[item.entry].name);
  });
  return weights;
}

}  // namespace ckavg
