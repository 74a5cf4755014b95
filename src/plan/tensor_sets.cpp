#include "plan/tensor_sets.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/conventions.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "plan/optimizer_state.h"

namespace ckavg {
namespace {

// Returns the key of the outermost container that the format has marked as an optimizer.
std::string optimizer_key_of(const Entry& entry) {
  const auto is_outermost = [](const Segment& segment) {
    return segment.kind == Segment::Kind::optimizer;
  };
  auto found = std::ranges::find_if(entry.path, is_outermost);
  if (found == entry.path.end() && !entry.path.empty() && entry.path.front().end > 0)
    found = entry.path.begin();
  return entry.name.substr(
      0, found != entry.path.end() && found->end > 0 ? found->end : entry.name.find_first_of("./"));
}

class Classifier {
 public:
  explicit Classifier(const Checkpoint& checkpoint)
      : checkpoint_(checkpoint),
        entries_(checkpoint.entries),
        profile_(recognise(checkpoint.path, checkpoint.metadata)),
        model_(find_evident_model(checkpoint)),
        is_placed_(entries_.size()) {}

  Classification run() && {
    std::vector<OptimizerState> optimizers = find_optimizer_states(checkpoint_, model_.keys);
    for (const OptimizerState& state : optimizers) {
      for (const size_t i : state.entries) is_placed_[i] = true;
    }
    add_model();
    for (OptimizerState& state : optimizers) {
      result_.optimizer_keys.push_back(state.key);
      result_.sets.push_back({state.key, Role::optimizer,
                              "it holds moments in the shapes of the parameters",
                              std::move(state.entries)});
    }
    const size_t judged = result_.sets.size();
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!is_placed_[i]) place(i);
    }
    for (ClassifiedSet& set : std::span(result_.sets).subspan(judged)) {
      if (set.reason.empty()) judge(set);
    }
    return std::move(result_);
  }

 private:
  // A bare state dict may have the loss or the epoch beside its weights, as an array of one number.
  [[nodiscard]] bool is_score_or_counter(const Entry& entry) const {
    return entry.tensor() != nullptr && entry.tensor()->shape().empty() &&
           !contains(entry.name, ".") && names_progress_or_score(entry.name);
  }

  void add_model() {
    if (model_.items.empty()) return;
    std::string reason = "it is under a key that scripts use for the model";
    if (model_.keys.front().empty()) reason = "these are the checkpoint's own tensors";
    if (profile_.is_known()) reason = "it is the framework's model";
    const size_t first = result_.sets.size();
    for (const std::string& key : model_.keys)
      result_.sets.push_back({.key = key, .reason = reason, .is_model = true});
    const bool has_arrays = std::ranges::any_of(entries_, looks_like_weight);
    for (const auto& [name, index] : model_.items) {
      const Entry& entry = entries_[index];
      if (entry.role != Role::weight) continue;
      if (is_placed_[index] || (has_arrays && is_score_or_counter(entry))) {
        result_.strays_in_model.push_back(entry.name);
        continue;
      }
      const auto key = std::ranges::find_if(
          model_.keys, [&](const std::string& one) { return is_within_key(entry.name, one); });
      const auto place = key == model_.keys.end() ? 0 : key - model_.keys.begin();
      result_.sets[first + static_cast<size_t>(place)].entries.push_back(index);
      is_placed_[index] = true;
      model_names_.insert(name);
    }
  }

  void place(size_t index) {
    const Entry& entry = entries_[index];
    ClassifiedSet set{.key = selecting_key(entry), .role = entry.role};
    if (entry.role == Role::optimizer) {
      set.key = optimizer_key_of(entry);
      set.reason = "it is saved as optimizers save their state";
    } else if (entry.role == Role::attribute) {
      set.reason = "a module holds it outside its state dict";
    } else if (entry.role == Role::bookkeeping) {
      set.reason = "it is serialised state, a counter or a setting";
    } else if (is_bookkeeping(entry, profile_)) {
      set.role = Role::bookkeeping;
      set.reason = "its key names a scheduler, a log, a random state or the like";
    }
    const auto [known, is_new] = places_.emplace(std::pair(set.key, set.role), result_.sets.size());
    if (is_new) result_.sets.push_back(std::move(set));
    result_.sets[known->second].entries.push_back(index);
  }

  [[nodiscard]] bool repeats_a_name_of_the_model(size_t index) const {
    return !find_ending(entries_[index].name, model_names_).empty();
  }

  [[nodiscard]] bool holds_only_masks(const std::vector<size_t>& arrays) const {
    bool are_masks = true;
    bool has_both_values = false;
    // The first array alone settles nearly every set.
    for (const std::span<const size_t> some : {std::span(arrays).first(1), std::span(arrays)}) {
      std::vector<Region> samples;
      for (const size_t i : some) {
        if (entries_[i].tensor() == nullptr) return false;
        samples.push_back(sample_of({entries_[i].tensor()}));
      }
      reduce_samples(samples, [&](size_t /*region*/, std::span<const Numbers> blocks) {
        const auto zeros = std::ranges::count(blocks[0], 0.0);
        const auto ones = std::ranges::count(blocks[0], 1.0);
        are_masks = are_masks && zeros + ones == std::ssize(blocks[0]);
        has_both_values = has_both_values || (zeros > 0 && ones > 1);
      });
      if (!are_masks) return false;
    }
    return has_both_values;
  }

  [[nodiscard]] std::vector<std::string_view> names_within(const ClassifiedSet& set) const {
    std::vector<std::string_view> names;
    for (const size_t i : set.entries) {
      const std::string_view name = entries_[i].name;
      names.push_back(name.substr(std::min(set.key.size(), name.size())));
    }
    return names;
  }

  // Returns whether a set of single numbers is the state of a module with one feature, such as the
  // normaliser of a critic's value. Such a module stores vectors of length 1 where a log would
  // store scalars, and they have the names of a mean and a variance, or those of another set's
  // arrays.
  [[nodiscard]] bool is_one_feature_module(const ClassifiedSet& set) const {
    const auto is_vector = [&](size_t i) {
      const Tensor* tensor = entries_[i].tensor();
      return tensor != nullptr && !tensor->shape().empty() &&
             family_of(tensor->dtype()) == Family::real;
    };
    if (set.entries.size() < 2 || std::ranges::none_of(set.entries, is_vector)) return false;
    const std::vector<std::string_view> names = names_within(set);
    const auto has_name = [&](std::string_view word) {
      return std::ranges::any_of(names,
                                 [&](std::string_view name) { return contains(name, word); });
    };
    const auto is_twin = [&](const ClassifiedSet& other) {
      return other.role == Role::weight && other.entries.size() == names.size() &&
             std::ranges::any_of(other.entries,
                                 [&](size_t i) { return looks_like_weight(entries_[i]); }) &&
             names_within(other) == names;
    };
    return (has_name("mean") && (has_name("var") || has_name("std"))) ||
           std::ranges::any_of(result_.sets, is_twin);
  }

  void judge(ClassifiedSet& set) const {
    std::vector<size_t> arrays;
    std::ranges::copy_if(set.entries, std::back_inserter(arrays),
                         [&](size_t i) { return looks_like_weight(entries_[i]); });
    const bool repeats_model =
        std::ranges::any_of(set.entries, [&](size_t i) { return repeats_a_name_of_the_model(i); });
    const bool is_in_file = std::ranges::count(checkpoint_.side_files, set.key, &SideFile::key) > 0;
    if (arrays.empty() && is_one_feature_module(set)) {
      set.reason = "it holds single numbers, under the names of a module's arrays";
    } else if (arrays.empty() &&
               !(repeats_model && set.key != entries_[set.entries.front()].name)) {
      set.role = Role::bookkeeping;
      set.reason = "it holds only integers and single numbers";
    } else if (!arrays.empty() && !is_in_file && holds_only_masks(arrays)) {
      set.role = Role::bookkeeping;
      set.reason = "it holds masks of zeros and ones";
    } else if (!profile_.preferred_key.empty() && set.key == profile_.preferred_key) {
      set.reason = "the framework's loader reads it in place of the model";
    } else {
      set.reason = repeats_model ? "it has tensors under the model's names"
                                 : "it holds floating arrays that are no optimizer's";
    }
  }

  const Checkpoint& checkpoint_;
  const std::vector<Entry>& entries_;
  const Profile& profile_;
  Weights model_;
  std::unordered_set<std::string_view> model_names_;
  std::vector<bool> is_placed_;
  std::map<std::pair<std::string, Role>, size_t> places_;  // Each set's index in `result_.sets`.
  Classification result_;
};

}  // namespace

bool Classification::is_in_optimizer(std::string_view name) const {
  return std::ranges::any_of(optimizer_keys,
                             [&](const std::string& key) { return is_within_key(name, key); });
}

std::vector<std::string> Classification::weight_keys() const {
  std::vector<std::string> keys;
  for (const ClassifiedSet& set : sets) {
    if (set.role == Role::weight) keys.push_back(set.key);
  }
  return keys;
}

Classification classify(const Checkpoint& checkpoint) { return Classifier(checkpoint).run(); }

TensorSet describe_set(const ClassifiedSet& set) {
  const char* role = set.role == Role::optimizer ? "optimizer" : "bookkeeping";
  return {.key = set.key,
          .role = set.role == Role::weight ? "weights" : role,
          .reason = set.reason,
          .tensors = set.entries.size()};
}

}  // namespace ckavg
