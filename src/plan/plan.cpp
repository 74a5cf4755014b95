#include "plan/plan.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "plan/adapter.h"
#include "plan/belonging.h"
#include "plan/exact_lora.h"
#include "plan/further_sets.h"
#include "plan/invariants.h"
#include "plan/leftovers.h"
#include "plan/lora_error.h"
#include "plan/masters.h"
#include "plan/matcher.h"
#include "plan/model_finder.h"
#include "plan/tensor_filter.h"
#include "plan/value_builder.h"

namespace ckavg {
namespace {

// Returns whether the entries have one shape and one family of dtypes, so that they can be
// averaged.
bool are_alike(const std::vector<const Entry*>& entries) {
  const Tensor* first = entries.front()->tensor();
  return std::ranges::all_of(entries, [&](const Entry* entry) {
    const Tensor* other = entry->tensor();
    return first == nullptr || other == nullptr ||
           (first->shape() == other->shape() &&
            family_of(first->dtype()) == family_of(other->dtype()));
  });
}

// Returns whether the entry is in a side file, such as a rank's file. A side file keeps its dtypes
// and its integers. The files of a tree (a folder of checkpoints that no layout describes) are not
// side files.
bool is_in_file(const Entry& entry) {
  return !entry.path.empty() && entry.path.front().kind == Segment::Kind::file;
}

// Finds the sets of weights to average, and matches each set between the inputs. The ValueBuilder,
// and ExactLora under --lora exact, then give the tensors their values.
class Planner {
 public:
  Planner(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
          std::shared_ptr<const Arithmetic> weights, AveragedSets sets,
          const std::vector<size_t>& oldest_first)
      : inputs_(inputs),
        donor_index_(donor),
        donor_(*inputs[donor]),
        recipe_(recipe),
        options_(recipe.tensors),
        sets_(sets),
        weights_(std::move(weights)),
        matcher_(inputs, donor, recipe.tensors),
        is_one_run_(!oldest_first.empty()),
        classes_(classify(donor_)),
        taken_(donor_.entries.size()),
        invariants_(donor, oldest_first, recipe),
        values_(inputs, donor, recipe, weights_, plan_) {
    plan_.values.resize(donor_.entries.size());
    if (recipe.output.cast) plan_.cast = recipe.output.cast->dtype;
    // An input of weight 0 is not read, which matters to exact LoRA, and to how --part divides the
    // files between machines.
    const bool has_zero = std::ranges::count(weights_->factors, 0) > 0;
    if (has_zero && (recipe.execution.part || options_.lora == Lora::exact))
      plan_.corrections.insert("zero-weight");
    if (options_.lora == Lora::exact) exact_lora_.emplace(inputs, donor, *weights_, plan_);
  }

  Plan run() && {
    refuse_base_beside_adapter(inputs_);
    const ModelFinder finder(inputs_, donor_, classes_, options_, sets_);
    plan_.weights = finder.in(donor_);
    plan_.keys = plan_.weights.keys;
    if (finder.leaves_out_strays()) plan_.corrections.insert("strays-in-model");
    TensorFilter filter(options_, plan_.weights, finder.is_one_of_several());
    if (filter.omits_keys()) plan_.corrections.insert("pattern-within-key");
    check_placeholders(filter);
    const MatchedSet model = add_model(finder, filter);
    if (follows_loader()) add_preferred_copy(filter);
    if (finder.is_one_of_several() || takes_further_sets()) add_further_sets(model, filter);
    if (std::ranges::count(plan_.values, nullptr) == std::ssize(plan_.values)) {
      fail(ErrorKind::selection,
           "nothing in {} would be averaged: its tensors are all excluded, or of a kind that is "
           "kept",
           quote(donor_.path.native()));
    }
    if (sets_ != AveragedSets::weights_alone) add_side_files(filter);
    if (sets_ == AveragedSets::all && !plan_.outdates_optimizer)
      add_masters(inputs_, donor_, recipe_, weights_, plan_);
    follow_aliases();
    if (exact_lora_) exact_lora_->finish(sets_);

    values_.finish();
    plan_.diagnostics.add(invariants_.diagnostics());
    warn_of_unmatched_patterns(filter);
    note_batch_norm();
    describe_sets();
    plan_.diagnostics.add(
        account_for_leftovers(inputs_, donor_, taken_, plan_.keys, sets_, !options_.keys.empty()));
    warn_if_unrelated(inputs_, donor_index_, is_one_run_, plan_);
    return std::move(plan_);
  }

 private:
  using FindSet = Matcher::FindSet;

  void add_set(const Weights& own, MatchedSet& set, bool is_side_file) {
    for (const Weights::Item& item : own.items) taken_[item.entry] = true;
    if (set.has_tied_counterparts) plan_.corrections.insert("tied-head");
    check_trained_tokens(inputs_, donor_index_, set);
    if (!options_.imitates_tool) invariants_.examine(set, values_.averages_integers(is_side_file));
    if (exact_lora_) exact_lora_->add_set(set);
    values_.add_set(set, is_side_file, [&](const Entry& entry) {
      return exact_lora_ && exact_lora_->is_in_module(entry);
    });
  }

  // Returns whether the sets besides the model are averaged. The multipliers for an interval apply
  // only to running means, and would be wrong for any other set.
  [[nodiscard]] bool takes_further_sets() const {
    return sets_ == AveragedSets::all && options_.keys.empty() && !options_.imitates_tool &&
           !is_of_running_means();
  }

  [[nodiscard]] bool is_dropped(const ClassifiedSet& set) const {
    const Changes changes{.drop_optimizer = recipe_.output.drop_optimizer,
                          .optimizer_keys = classes_.optimizer_keys};
    return changes.drops(set.key);
  }

  void add_further_sets(const MatchedSet& model, TensorFilter& filter) {
    FurtherSets further(inputs_, donor_index_, matcher_, filter, model, is_one_run_);
    std::map<std::string, std::vector<std::string>> unmatched;  // Keys, by the reason.
    for (ClassifiedSet& set : classes_.sets) {
      const auto is_its_file = [&](const SideFile& file) { return set.key.starts_with(file.key); };
      if (set.role != Role::weight || set.is_model || taken_[set.entries.front()] ||
          std::ranges::any_of(donor_.side_files, is_its_file)) {
        continue;
      }
      for (const size_t i : set.entries) taken_[i] = true;
      if (is_dropped(set)) continue;
      FurtherSet found = further.compare(set);
      switch (found.verdict) {
        case FurtherSet::Verdict::averaged:
          add_set({}, found.matched, is_in_file(donor_.entries[set.entries.front()]));
          plan_.keys.push_back(set.key);
          continue;
        case FurtherSet::Verdict::bookkeeping:
          set.role = Role::bookkeeping;
          set.reason = found.reason;
          continue;
        case FurtherSet::Verdict::unmatched: unmatched[found.reason].push_back(set.key); break;
        case FurtherSet::Verdict::frozen: break;
      }
      set.reason += ". It is not averaged, as " + found.reason;
      plan_.other_keys.push_back(set.key);
    }
    for (const auto& [reason, keys] : unmatched) {
      plan_.diagnostics.add(
          Code::weights_not_averaged,
          "the weights under {} are not averaged, and keep the donor's values, as {}",
          quote_some(keys), reason);
    }
  }

  // Fills in `plan_.sets`. Also marks optimizer state and bookkeeping as handled, so that neither
  // gets a warning as a leftover.
  void describe_sets() {
    plan_.optimizer_keys = classes_.optimizer_keys;
    for (const ClassifiedSet& set : classes_.sets) {
      TensorSet& described = plan_.sets.emplace_back(describe_set(set));
      const bool is_left = std::ranges::none_of(set.entries, [&](size_t i) { return taken_[i]; });
      if (set.role == Role::weight && is_left && !options_.keys.empty())
        described.reason += ". It is not averaged, as --key leaves it out";
      for (const size_t i : set.entries) {
        described.averaged += plan_.values[i] ? 1U : 0U;
        if (set.role == Role::optimizer || set.role == Role::bookkeeping) taken_[i] = true;
      }
    }
    std::ranges::copy(other_weight_keys(donor_.entries, taken_),
                      std::back_inserter(plan_.other_keys));
  }

  // Adds a side file, or the copy that a loader prefers. If some input lacks the set, there is no
  // error: the set keeps the donor's values, and a later warning names the set.
  void add_named_set(const std::string& key, const FindSet& find, TensorFilter& filter,
                     bool is_side_file) {
    Weights own;
    MatchedSet set;
    try {
      own = find(donor_);
      if (own.items.empty()) return;
      set = matcher_.match(own, find, filter);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::selection && error.kind() != ErrorKind::mismatch) throw;
      return;
    }
    if (!std::ranges::all_of(set.counterparts, are_alike)) return;
    add_set(own, set, is_side_file);
    plan_.keys.push_back(key);
  }

  [[nodiscard]] bool is_of_running_means() const {
    return recipe_.weighing.rule.kind == Weighting::Kind::interval;
  }

  [[nodiscard]] bool follows_loader() const {
    return sets_ == AveragedSets::all && options_.keys.empty() &&
           !recognise(donor_.path, donor_.metadata).preferred_key.empty();
  }

  // The weights that a loader reads from the output must be the mean of the weights that it reads
  // from each input. So if the donor has only a model, the model's counterpart may be another
  // input's EMA.
  MatchedSet add_model(const ModelFinder& finder, const TensorFilter& filter) {
    const bool is_loaded =
        follows_loader() && find_loaded_weights(donor_).keys == plan_.weights.keys;
    const auto find = [&](const Checkpoint& input) -> Weights {
      if (is_of_running_means()) return find_running_mean(input);
      // A running average in a weights-only file does not have the keys that the weights were
      // under.
      const bool is_bare =
          options_.accumulates && sets_ == AveragedSets::weights_alone && &input != &donor_;
      if (is_bare) return find_weights(input, {});
      return is_loaded ? find_loaded_weights(input) : finder.in(input);
    };
    MatchedSet set = matcher_.match_model(filter, find, plan_.diagnostics);
    add_set(plan_.weights, set, false);
    // Scaling one adapter by w scales the product of its factors by w squared.
    if (!exact_lora_ && (inputs_.size() > 1 || !weights_->sums_to_one)) {
      plan_.diagnostics.add(report_error_of_factors(donor_, set, *weights_));
    }
    return set;
  }

  Weights find_running_mean(const Checkpoint& input) {
    const Weights mean =
        find_weights(input, {recognise(input.path, input.metadata).running_mean_key});
    const auto is_coarse = [&](const Weights::Item& item) {
      const Tensor* tensor = input.entries[item.entry].tensor();
      return tensor != nullptr && is_narrow(tensor->dtype());
    };
    if (std::ranges::any_of(mean.items, is_coarse)) {
      plan_.diagnostics.add(Code::coarse_inputs,
                            "the running mean in {} has only 16 bits, and subtracting one running "
                            "mean from another magnifies their rounding",
                            quote(input.path.native()));
    }
    return mean;
  }

  void add_preferred_copy(TensorFilter& filter) {
    const std::vector<std::string> keys = find_loaded_weights(donor_).keys;
    if (keys != plan_.weights.keys) add_named_set(keys.front(), find_loaded_weights, filter, false);
  }

  void add_side_files(TensorFilter& filter) {
    for (const SideFile& file : donor_.side_files) {
      const auto is_within = [&](const std::string& key) {
        return file.key.starts_with(key + '/');
      };
      if (!options_.keys.empty() && std::ranges::none_of(options_.keys, is_within)) continue;
      if (file.is_for_resuming && (recipe_.output.drop_optimizer || plan_.outdates_optimizer))
        continue;
      const auto find = [&](const Checkpoint& input) {
        Weights weights = input.weights({file.key});
        std::erase_if(weights.items, [&](const Weights::Item& item) {
          const Entry& entry = input.entries[item.entry];
          return is_bookkeeping(entry, unknown_framework()) || classes_.is_in_optimizer(entry.name);
        });
        return weights;
      };
      add_named_set(file.key, find, filter, true);
    }
  }

  // A sharded trainer saves an empty tensor, or a tensor on the meta device, for a weight that is
  // stored elsewhere. Throws if most parameters are such placeholders, and warns if some are.
  void check_placeholders(const TensorFilter& filter) {
    std::vector<std::string> empty;
    size_t filled = 0;
    for (const auto& [name, index] : plan_.weights.items) {
      const Entry& entry = donor_.entries[index];
      const bool is_parameter = name.ends_with("weight") || name.ends_with("bias");
      const bool has_no_data =
          entry.tensor() != nullptr ? entry.tensor()->shape() == Shape{0} : entry.parts().empty();
      if (is_parameter && has_no_data && filter.passes(name)) empty.push_back(name);
      if (is_parameter && !has_no_data) ++filled;
    }
    if (empty.size() > filled) {
      fail(ErrorKind::unsupported,
           "{} has empty placeholders for its weights, such as {}. A trainer that shards the model "
           "keeps them in other files. Gather them, and average the result",
           quote(donor_.path.native()), quote(empty.front()));
    }
    if (!empty.empty()) {
      plan_.diagnostics.add(Code::placeholder_data,
                            "{} has no data for {}, so neither has the average",
                            quote(donor_.path.native()), quote_some(empty));
    }
  }

  // A pickled module may refer to one of its weights a second time, outside its state dict. Such an
  // alias gets the same value as the weight.
  void follow_aliases() {
    std::unordered_map<std::string, ValuePtr> means;  // By the identity of the donor's tensor.
    const auto is_attribute = [](const Entry& entry) { return entry.role == Role::attribute; };
    if (std::ranges::none_of(donor_.entries, is_attribute)) return;
    for (size_t i = 0; i < plan_.values.size(); ++i) {
      if (plan_.values[i]) means.emplace(donor_.entries[i].tensor()->identity(), plan_.values[i]);
    }
    for (size_t i = 0; i < plan_.values.size(); ++i) {
      const Entry& entry = donor_.entries[i];
      if (is_attribute(entry) && !taken_[i] && entry.tensor() != nullptr) {
        plan_.values[i] = means[entry.tensor()->identity()];
        taken_[i] = plan_.values[i] != nullptr;
      }
    }
  }

  void warn_of_unmatched_patterns(const TensorFilter& filter) {
    for (const std::string& expression : filter.unmatched()) {
      plan_.diagnostics.add(Code::unmatched_pattern,
                            "{} matches no tensor. Their names are like {}", quote(expression),
                            quote(plan_.weights.items.front().name));
    }
  }

  void note_batch_norm() {
    const auto is_statistic = [](const ValuePtr& value) { return value && value->is_variance; };
    if (inputs_.size() == 1 || std::ranges::none_of(plan_.values, is_statistic)) return;
    plan_.diagnostics.add(Code::batch_norm,
                          "batch norm's statistics are averaged too, which suits checkpoints that "
                          "lie close together. To measure them afresh for a PyTorch model, call "
                          "ckavg.recompute_batch_norm(model, loader) in Python");
  }

  std::span<const CheckpointPtr> inputs_;
  size_t donor_index_;
  const Checkpoint& donor_;
  const Recipe& recipe_;
  const Recipe::Tensors& options_;
  AveragedSets sets_;
  std::shared_ptr<const Arithmetic> weights_;
  Matcher matcher_;
  bool is_one_run_;
  Classification classes_;
  Plan plan_;
  std::vector<bool> taken_;  // Whether each entry of the donor is handled, even if it is excluded.
  Invariants invariants_;
  ValueBuilder values_;
  std::optional<ExactLora> exact_lora_;
};

}  // namespace

std::string Plan::describe_corrections() const {
  std::string text;
  for (const std::string_view name : corrections) text.append(" !").append(name);
  return text;
}

Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
               std::shared_ptr<const Arithmetic> weights, AveragedSets sets,
               const std::vector<size_t>& oldest_first) {
  const Fetch ahead(spans_of_small_integer_tensors(inputs));
  return Planner(inputs, donor, recipe, std::move(weights), sets, oldest_first).run();
}

}  // namespace ckavg
