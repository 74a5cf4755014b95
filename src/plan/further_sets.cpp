#include "plan/further_sets.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/conventions.h"
#include "frameworks/tensor_names.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

using Counterpart = std::vector<const Entry*>;

bool have_one_shape(const Counterpart& entries) {
  const Tensor* first = entries.front()->tensor();
  return std::ranges::all_of(entries, [&](const Entry* entry) {
    return first == nullptr || entry->tensor() == nullptr ||
           first->shape() == entry->tensor()->shape();
  });
}

bool are_identical(const Counterpart& entries) {
  return std::all_of(entries.begin() + 1, entries.end(),
                     [&](const Entry* entry) { return same_contents(*entries.front(), *entry); });
}

// Removes the vectors whose length differs between inputs. Such a vector is a log, for example of
// the losses so far.
void remove_logs(MatchedSet& set) {
  MatchedSet rest = {.quantised = std::move(set.quantised)};
  for (size_t i = 0; i < set.items.size(); ++i) {
    const Tensor* first = set.counterparts[i].front()->tensor();
    if (first != nullptr && first->shape().size() == 1 && !have_one_shape(set.counterparts[i]))
      continue;
    rest.items.push_back(std::move(set.items[i]));
    rest.counterparts.push_back(std::move(set.counterparts[i]));
  }
  set = std::move(rest);
}

}  // namespace

FurtherSets::FurtherSets(std::span<const CheckpointPtr> inputs, size_t donor,
                         const Matcher& matcher, TensorFilter& filter, const MatchedSet& model,
                         bool is_one_run)
    : inputs_(inputs),
      donor_index_(donor),
      donor_(*inputs[donor]),
      matcher_(matcher),
      filter_(filter),
      model_(model),
      is_one_run_(is_one_run) {
  for (const Weights::Item& item : filter.model().items) {
    const Tensor* tensor = donor_.entries[item.entry].tensor();
    if (tensor != nullptr && family_of(tensor->dtype()) == Family::real)
      model_shapes_.insert(tensor->shape());
  }
}

// Returns whether an entry of a set is a counter, a setting or a random state, and not a weight. An
// EMA keeps its step and its decay beside its weights, and a trainer may keep a list of losses
// there. A single number that the model has too, such as a learned temperature, is a weight.
bool FurtherSets::is_counter(const Entry& entry, const std::string& name) const {
  if (looks_like_weight(entry) || entry.tensor() == nullptr) return false;
  if (volume(entry.tensor()->shape()) > 1) return is_generator_state(name, *entry.tensor());
  if (!filter_.name_in_model(name).empty()) return false;
  const bool is_in_list = !entry.path.empty() && entry.path.back().kind == Segment::Kind::list;
  const bool is_integer = family_of(entry.tensor()->dtype()) != Family::real;
  if (is_in_list)
    return is_integer || (entry.tensor()->shape().empty() && !model_shapes_.contains({}));
  return !contains(name, ".") && (is_integer || names_progress_or_score(name));
}

Weights FurtherSets::find_in(const Checkpoint& input, const ClassifiedSet& set) {
  const auto [by_key, is_new] = entries_by_key_.try_emplace(&input);
  for (size_t i = 0; is_new && i < input.entries.size(); ++i) {
    if (input.entries[i].role == Role::weight)
      by_key->second[selecting_key(input.entries[i])].push_back(i);
  }
  // The donor's key may also hold tensors that were classified as a separate set, such as moments.
  std::unordered_set<std::string_view> apart;
  for (const size_t i : entries_by_key_.at(&donor_)[set.key]) {
    if (!std::ranges::binary_search(set.entries, i)) apart.insert(donor_.entries[i].name);
  }
  Weights weights{.keys = {set.key}};
  for (const size_t i : by_key->second[set.key]) {
    const Entry& entry = input.entries[i];
    const std::string name =
        entry.name == set.key ? set.key : entry.name.substr(set.key.size() + 1);
    if (!apart.contains(entry.name) && !is_counter(entry, name)) weights.items.push_back({name, i});
  }
  return weights;
}

// Returns whether a set has the model's shapes but none of its names, as a bare list of parameters
// has.
bool FurtherSets::is_nameless_copy(const Weights& own) const {
  return std::ranges::all_of(own.items, [&](const Weights::Item& item) {
    const Tensor* tensor = donor_.entries[item.entry].tensor();
    return filter_.name_in_model(item.name).empty() && tensor != nullptr &&
           model_shapes_.contains(tensor->shape());
  });
}

std::string FurtherSets::find_obstacle(const MatchedSet& set) const {
  for (size_t i = 0; i < set.items.size(); ++i) {
    const Counterpart& entries = set.counterparts[i];
    const Tensor* own = entries[donor_index_]->tensor();
    const auto is_plain = [&](const Entry* entry) {
      return own != nullptr && entry->tensor() != nullptr && !set.quantised.contains(entry) &&
             family_of(entry->tensor()->dtype()) == family_of(own->dtype()) &&
             family_of(own->dtype()) != Family::codes;
    };
    if (!have_one_shape(entries))
      return fmt::format("the inputs give {} different shapes", quote(set.items[i].name));
    if (!std::ranges::all_of(entries, is_plain) && !are_identical(entries))
      return fmt::format("{} is not an array of plain numbers", quote(set.items[i].name));
  }
  return "";
}

bool FurtherSets::has_unrelated_input(const MatchedSet& set) const {
  std::vector<Counterparts> tensors;
  for (const Counterpart& entries : set.counterparts) {
    Counterparts dense;
    for (const Entry* entry : entries) dense.push_back(entry->tensor());
    if (std::ranges::count(dense, nullptr) == 0 && have_one_shape(entries))
      tensors.push_back(std::move(dense));
  }
  return std::ranges::any_of(measure_distances(tensors, inputs_.size(), donor_index_),
                             &InputDistance::is_unrelated);
}

FurtherSet FurtherSets::compare(const ClassifiedSet& set) {
  using enum FurtherSet::Verdict;
  const Weights own = find_in(donor_, set);
  if (own.items.empty()) return {bookkeeping, "it holds only counters"};
  if (inputs_.size() == 1) return {frozen, "there is only one input"};
  for (const CheckpointPtr& input : inputs_) {
    if (find_in(*input, set).items.empty())
      return {unmatched, fmt::format("{} lacks them", quote(input->path.native()))};
  }
  FurtherSet result;
  try {
    result.matched =
        matcher_.match(own, [&](const Checkpoint& input) { return find_in(input, set); }, filter_);
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return {unmatched, "the inputs have different tensors there"};
  }
  const bool is_filtered_out = result.matched.items.empty();
  remove_logs(result.matched);
  if (result.matched.items.empty() && !is_filtered_out)
    return {bookkeeping, "its length changes between the inputs, as that of a log does"};
  if (std::string obstacle = find_obstacle(result.matched); !obstacle.empty())
    return {unmatched, std::move(obstacle)};
  if (!is_filtered_out && std::ranges::all_of(result.matched.counterparts, are_identical))
    return {frozen, "every input has the same values"};
  if (filter_.divides_model() && is_nameless_copy(own))
    return {unmatched, "they lack the names by which --include and --exclude choose in the model"};
  if (is_filtered_out) return {frozen, "--include or --exclude leaves it out"};
  if (has_unrelated_input(result.matched) && !has_unrelated_input(model_)) {
    // Within one training, weights change little from one save to the next. Momentum, noise and
    // buffers of samples change altogether.
    return {is_one_run_ ? bookkeeping : unmatched,
            "its values in one input have nothing in common with those in another"};
  }
  return result;
}

}  // namespace ckavg
