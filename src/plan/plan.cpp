#include "plan/plan.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "engine/engine.h"
#include "frameworks/quantisation.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "plan/adapter.h"
#include "plan/alignment.h"
#include "plan/belonging.h"
#include "plan/exact_lora.h"
#include "plan/leftovers.h"
#include "plan/lora_error.h"
#include "plan/masters.h"
#include "plan/matcher.h"
#include "plan/matching.h"

namespace ckavg {
namespace {

bool is_narrow(DType dtype) { return family_of(dtype) == Family::real && size_of(dtype) < 4; }

// Whether they have one shape and one kind of number, so that they can be averaged.
bool are_alike(const std::vector<const Entry*>& entries) {
  const Tensor* first = entries.front()->tensor();
  return std::ranges::all_of(entries, [&](const Entry* entry) {
    const Tensor* other = entry->tensor();
    return first == nullptr || other == nullptr ||
           (first->shape() == other->shape() &&
            family_of(first->dtype()) == family_of(other->dtype()));
  });
}

class Planner {
 public:
  Planner(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
          std::shared_ptr<const Arithmetic> weights, AveragedSets sets)
      : inputs_(inputs),
        donor_index_(donor),
        donor_(*inputs[donor]),
        recipe_(recipe),
        options_(recipe.tensors),
        sets_(sets),
        weights_(std::move(weights)),
        matcher_(inputs, donor, recipe.tensors),
        taken_(donor_.entries.size()) {
    plan_.values.resize(donor_.entries.size());
    if (recipe.output.cast) plan_.cast = recipe.output.cast->dtype;
    // A part's share of the files follows the bytes that are read, and a weight of 0 reads none.
    if (std::ranges::count(weights_->factors, 0) > 0) plan_.corrections.insert("zero-weight");
    if (options_.lora == Lora::exact) exact_lora_.emplace(inputs, donor, *weights_, plan_);
    const Adapter adapter(donor_);
    for (const LoraModule& module : adapter.modules()) lora_alphas_.insert(module.alpha);
  }

  Plan run() && {
    plan_.weights = find_weights(donor_, options_.keys);
    plan_.keys = plan_.weights.keys;
    check_placeholders();
    add_model();
    if (exact_lora_) exact_lora_->require_modules();
    if (std::ranges::count(plan_.values, nullptr) == std::ssize(plan_.values)) {
      fail(ErrorKind::selection,
           "nothing in {} would be averaged: its tensors are all excluded, or of a kind that is "
           "kept",
           quote(donor_.path.native()));
    }
    if (follows_loader()) add_preferred_copy();
    if (sets_ != AveragedSets::weights_alone) add_side_files();
    if (sets_ == AveragedSets::model_and_copy && !plan_.outdates_optimizer)
      add_masters(inputs_, donor_, recipe_, weights_, plan_);
    follow_aliases();
    if (exact_lora_) exact_lora_->finish(sets_);

    if (is_widened_ && !plan_.cast) plan_.cast = DType::float32;
    add_warnings();
    note_batch_norm();
    plan_.other_keys = other_weight_keys(donor_.entries, taken_);
    plan_.diagnostics.add(
        account_for_leftovers(inputs_, donor_, taken_, sets_, !options_.keys.empty()));
    warn_if_unrelated(inputs_, donor_index_, plan_);
    return std::move(plan_);
  }

 private:
  using FindSet = Matcher::FindSet;

  void add_set(const Weights& own, const MatchedSet& set, bool is_side_file) {
    quantised_ = find_quantised(donor_, own);
    for (const Weights::Item& item : own.items) taken_[item.entry] = true;
    check_trained_tokens(inputs_, donor_index_, set);
    if (exact_lora_) exact_lora_->add_set(set);
    for (size_t i = 0; i < set.items.size(); ++i) {
      const size_t entry = set.items[i].entry;
      if (exact_lora_ && exact_lora_->is_in_module(donor_.entries[entry])) continue;
      plan_.values[entry] = decide(set.items[i], set.counterparts[i], is_side_file);
    }
  }

  // Unlike the model, a further set that the inputs do not share is no error. It is left over, and
  // so gets a warning.
  void add_further_set(const std::string& key, const FindSet& find, bool is_side_file) {
    Weights own;
    MatchedSet set;
    try {
      own = find(donor_);
      set = matcher_.match(own, find);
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
    return sets_ == AveragedSets::model_and_copy && options_.keys.empty() &&
           !recognise(donor_.path, donor_.metadata).preferred_key.empty();
  }

  // What the loader reads from the output is the mean of what it reads from each input. So where
  // the donor has only a model, its counterpart may be another input's EMA.
  void add_model() {
    const bool is_loaded =
        follows_loader() && find_loaded_weights(donor_).keys == plan_.weights.keys;
    const auto find = [&](const Checkpoint& input) -> Weights {
      if (is_of_running_means()) return find_running_mean(input);
      // A running average that is of the weights alone has lost the keys that they were under.
      const bool is_bare =
          options_.accumulates && sets_ == AveragedSets::weights_alone && &input != &donor_;
      if (is_bare) return find_weights(input, {});
      return is_loaded ? find_loaded_weights(input) : find_weights(input, options_.keys);
    };
    const MatchedSet set = matcher_.match_model(plan_.weights, find, plan_.diagnostics);
    add_set(plan_.weights, set, false);
    // Scaling one adapter by w scales the product of its factors by w squared.
    if (!exact_lora_ && (inputs_.size() > 1 || !weights_->sums_to_one)) {
      plan_.diagnostics.add(report_error_of_factors(donor_, set, *weights_));
    }
    if (!weights_->sums_to_one) warn_of_scaled_whole_tensors(set);
  }

  // Weights that do not sum to 1 are meant to scale an adapter's update. But a tensor that the
  // adapter replaces whole, such as a head, is no update, and scaling it does not scale its change.
  void warn_of_scaled_whole_tensors(const MatchedSet& set) {
    if (std::ranges::none_of(set.items, is_lora_factor, &Weights::Item::name)) return;
    std::vector<std::string> names;
    for (const auto& [name, entry] : set.items) {
      const ValuePtr& value = plan_.values[entry];
      if (value && family_of(value->dtype) == Family::real && !is_adapter_factor(name) &&
          !is_alpha(name, donor_.entries[entry])) {
        names.push_back(name);
      }
    }
    if (names.empty()) return;
    plan_.diagnostics.add(Code::lora_scaling,
                          "the weights do not sum to 1, so they also scale the tensors that the "
                          "adapter holds whole: {}. To keep the donor's, name them with --exclude",
                          quote_some(names));
  }

  [[nodiscard]] bool is_alpha(const std::string& name, const Entry& own) const {
    return is_lora_scale(name) || lora_alphas_.contains(&own);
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
                            "the running mean in {} has only 16 bits, and taking one from another "
                            "magnifies their rounding",
                            quote(input.path.native()));
    }
    return mean;
  }

  void add_preferred_copy() {
    const std::vector<std::string> keys = find_loaded_weights(donor_).keys;
    if (keys != plan_.weights.keys) add_further_set(keys.front(), find_loaded_weights, false);
  }

  void add_side_files() {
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
          return is_bookkeeping(input.entries[item.entry], unknown_framework());
        });
        return weights;
      };
      add_further_set(file.key, find, true);
    }
  }

  // A sharded trainer saves an empty tensor, or one on the meta device, where a weight is
  // elsewhere.
  void check_placeholders() {
    std::vector<std::string> empty;
    size_t filled = 0;
    for (const auto& [name, index] : plan_.weights.items) {
      const Entry& entry = donor_.entries[index];
      const bool is_parameter = name.ends_with("weight") || name.ends_with("bias");
      const bool has_no_data =
          entry.tensor() != nullptr ? entry.tensor()->shape() == Shape{0} : entry.parts().empty();
      if (is_parameter && has_no_data && options_.passes(name)) empty.push_back(name);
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

  // A pickled module may refer to one of its weights a second time, outside its state dict.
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

  ValuePtr decide(const Weights::Item& item, const std::vector<const Entry*>& entries,
                  bool is_side_file) {
    const Entry& own = donor_.entries[item.entry];
    if (own.role == Role::optimizer && recipe_.output.drop_optimizer) {
      fail(ErrorKind::usage, "--key selects {}, which --drop-optimizer drops", quote(own.name));
    }
    if (const std::optional<std::string> what = why_not_numbers(item.entry, entries)) {
      require_agreement(item.name, own, entries, *what);
      return nullptr;
    }
    Value value{.name = item.name,
                .dtype = own.tensor()->dtype(),
                .shape = own.tensor()->shape(),
                .allows_nan = is_uninitialised(item.name)};
    Sum sum{.how = weights_};
    std::string identity;
    for (size_t i = 0; i < entries.size(); ++i) {
      check_compatible(item.name, *own.tensor(), *entries[i]->tensor(), *inputs_[i]);
      sum.from.push_back(entries[i]->tensor());
      identity += entries[i]->tensor()->identity();
    }
    // An alpha is a setting and not a weight. Summing it would scale the update a second time.
    if (is_alpha(item.name, own)) {
      const bool agrees = all_agree(own, entries);
      if (!agrees) differing_scales_.push_back(item.name);
      if (!agrees || !weights_->sums_to_one) plan_.corrections.insert("kept-alpha");
      sum = {{own.tensor()}, std::make_shared<Arithmetic>(Arithmetic::uniform(1))};
    }

    const Family family = family_of(value.dtype);
    if (family == Family::boolean || family == Family::integer) {
      // A counter differs as a matter of course. An array is more likely to hold indexes or a mask.
      const bool is_array = volume(value.shape) > 1 && !is_random_state(item.name);
      if (is_array && !options_.integers && !all_agree(own, entries))
        differing_arrays_.push_back(item.name);
      const bool keeps = donor_.format.keeps_integers || is_side_file || options_.accumulates ||
                         is_of_running_means();
      const Integers usual = keeps ? Integers::keep : Integers::mean;
      if (family == Family::boolean || options_.integers.value_or(usual) == Integers::keep)
        return nullptr;
    }
    if (family == Family::real) {
      // A side file may be a variant in a dtype of its own, which its name or its index states.
      if (!is_side_file) value.dtype = plan_.cast.value_or(value.dtype);
      if (options_.accumulates && is_narrow(value.dtype)) value.dtype = DType::float32;
      is_widened_ = is_widened_ || (!is_side_file && value.dtype != own.tensor()->dtype());
      value.is_variance = is_variance(item.name);
    }
    ValuePtr& shared = by_identity_[identity];
    if (shared) return shared;
    const auto has_other_shape = [&](const Tensor* source) {
      return source->shape() != own.tensor()->shape();
    };
    const bool is_resized = std::ranges::any_of(sum.from, has_other_shape);
    value.op = std::move(sum);
    shared = std::make_shared<Value>(std::move(value));
    if (is_resized) shared = join_vocabularies(shared, *own.tensor(), plan_.diagnostics);
    return shared;
  }

  static bool all_agree(const Entry& own, const std::vector<const Entry*>& entries) {
    return std::ranges::all_of(
        entries, [&](const Entry* entry) { return entry == &own || same_contents(own, *entry); });
  }

  [[nodiscard]] std::optional<std::string> why_not_numbers(
      size_t own, const std::vector<const Entry*>& entries) const {
    if (const auto scheme = quantised_.find(own); scheme != quantised_.end()) {
      return fmt::format("part of a quantised weight ({})", scheme->second);
    }
    for (const Entry* entry : entries) {
      if (const auto* opaque = std::get_if<Opaque>(&entry->data)) return opaque->what;
      const DType dtype = entry->tensor()->dtype();
      if (family_of(dtype) == Family::codes) {
        return fmt::format("a tensor of {} codes", name_of(dtype));
      }
    }
    return std::nullopt;
  }

  void require_agreement(const std::string& name, const Entry& own,
                         const std::vector<const Entry*>& entries, std::string_view what) const {
    for (size_t i = 0; i < entries.size(); ++i) {
      check_interrupt(recipe_.execution.run);
      if (entries[i] == &own || same_contents(own, *entries[i])) continue;
      fail(
          ErrorKind::unsupported,
          "{} is {}, and differs between {} and {}\n  The mean of its stored numbers is not the "
          "mean of what they stand for. Average checkpoints of plain, unquantised tensors, or keep "
          "the donor's with --exclude",
          quote(name), what, quote(donor_.path.native()), quote(inputs_[i]->path.native()));
    }
  }

  void check_compatible(const std::string& name, const Tensor& own, const Tensor& other,
                        const Checkpoint& input) {
    const auto reject = [&](std::string_view expected, std::string_view found,
                            std::string_view advice) {
      fail(ErrorKind::mismatch,
           "{} is {} in {}, but {} in {}\n  Are they from the same model? To keep the donor's "
           "values for it, name it with --exclude{}",
           quote(name), expected, quote(donor_.path.native()), found, quote(input.path.native()),
           advice);
    };
    const bool is_resized = differ_in_vocabulary(name, own.shape(), other.shape());
    if (own.shape() != other.shape() && !(is_resized && options_.align)) {
      std::string_view advice;
      if (is_resized)
        advice = "\n  If one has added to the vocabulary, --align averages the rows that both have";
      if (contains(name, "lora")) advice = "\n  For adapters of different ranks, add --lora exact";
      reject(to_string(own.shape()), to_string(other.shape()), advice);
    }
    if (own.dtype() == other.dtype()) return;
    if (family_of(own.dtype()) != family_of(other.dtype())) {
      reject(name_of(own.dtype()), name_of(other.dtype()), "");
    }
    // A running mean is wider than the model on purpose.
    if (options_.accumulates || is_of_running_means()) return;
    other_dtypes_[fmt::format("{} has {} where the donor has {}", quote(input.path.native()),
                              name_of(other.dtype()), name_of(own.dtype()))]
        .push_back(name);
  }

  void add_warnings() {
    for (const auto& [difference, names] : other_dtypes_) {
      plan_.diagnostics.add(Code::mixed_dtypes, "{}: {}", difference, quote_some(names));
    }
    if (!differing_arrays_.empty()) {
      plan_.diagnostics.add(Code::integers_differ,
                            "arrays of integers or booleans differ between the inputs: {}. If they "
                            "are indexes, masks or codes, the weights that go with them do not "
                            "match. Say what is to become of them with --integers",
                            quote_some(differing_arrays_));
    }
    if (!differing_scales_.empty()) {
      plan_.diagnostics.add(Code::lora_scaling,
                            "the inputs scale LoRA's update differently, by {}. The output has the "
                            "donor's scale. To allow for each input's own, add --lora exact",
                            quote_some(differing_scales_));
    }
    const auto& items = plan_.weights.items;
    for (const auto* patterns : {&options_.include, &options_.exclude}) {
      for (const Pattern& pattern : *patterns) {
        if (std::ranges::any_of(items,
                                [&](const auto& item) { return pattern.occurs_in(item.name); })) {
          continue;
        }
        plan_.diagnostics.add(Code::unmatched_pattern,
                              "{} matches no tensor. Their names are like {}",
                              quote(pattern.expression()), quote(items.front().name));
      }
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
  Plan plan_;
  std::vector<bool> taken_;  // The donor's entries that are in a set, even if they are excluded.
  std::unordered_map<size_t, std::string_view> quantised_;  // Of the current set.
  std::unordered_map<std::string, ValuePtr> by_identity_;
  std::map<std::string, std::vector<std::string>> other_dtypes_;
  std::vector<std::string> differing_arrays_;
  std::vector<std::string> differing_scales_;
  std::optional<ExactLora> exact_lora_;
  std::unordered_set<const Entry*> lora_alphas_;
  bool is_widened_ = false;
};

}  // namespace

std::string Plan::describe_corrections() const {
  std::string text;
  for (const std::string_view name : corrections) text.append(" !").append(name);
  return text;
}

Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
               std::shared_ptr<const Arithmetic> weights, AveragedSets sets) {
  return Planner(inputs, donor, recipe, std::move(weights), sets).run();
}

}  // namespace ckavg
