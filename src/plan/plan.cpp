#include "plan/plan.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "engine/engine.h"
#include "frameworks/quantisation.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"
#include "plan/belonging.h"
#include "plan/leftovers.h"
#include "plan/masters.h"
#include "plan/matching.h"

namespace ckavg {
namespace {

class NameFilter {
 public:
  explicit NameFilter(const AverageOptions& options)
      : include_(options.include.begin(), options.include.end()),
        exclude_(options.exclude.begin(), options.exclude.end()) {}

  [[nodiscard]] bool passes(const std::string& name) const {
    const auto matches = [&](const Pattern& pattern) { return pattern.occurs_in(name); };
    return (include_.empty() || std::ranges::any_of(include_, matches)) &&
           std::ranges::none_of(exclude_, matches);
  }

 private:
  std::vector<Pattern> include_;
  std::vector<Pattern> exclude_;
};

// A set of the donor's weights, and each one's counterparts in all the inputs.
struct MatchedSet {
  std::vector<Weights::Item> items;
  std::vector<std::vector<const Entry*>> counterparts;  // For each item, one for each input.
};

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
  Planner(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options,
          Reach reach)
      : inputs_(inputs),
        donor_index_(donor),
        donor_(*inputs[donor]),
        options_(options),
        reach_(reach),
        filter_(options),
        taken_(donor_.entries.size()) {
    plan_.values.resize(donor_.entries.size());
    if (!options.dtype.empty()) plan_.cast = parse_floating_dtype(options.dtype);
  }

  Plan run() && {
    plan_.weights = find_weights(donor_, options_.keys);
    plan_.keys = plan_.weights.keys;
    check_placeholders();
    add_model();
    if (std::ranges::count(plan_.values, nullptr) == std::ssize(plan_.values)) {
      fail(ErrorKind::selection,
           "nothing in {} would be averaged: its tensors are all excluded, or of a kind that is "
           "kept",
           quote(donor_.path.native()));
    }
    if (follows_loader()) add_preferred_copy();
    if (reach_ != Reach::weights_alone) add_side_files();
    if (reach_ == Reach::model_and_copy) add_masters(inputs_, donor_, options_, plan_);
    follow_aliases();

    add_warnings();
    plan_.other_keys = other_weight_keys(donor_.entries, taken_);
    plan_.diagnostics.add(
        account_for_leftovers(inputs_, donor_, taken_, reach_, !options_.keys.empty()));
    check_belonging(inputs_, donor_index_, plan_);
    return std::move(plan_);
  }

 private:
  using FindSet = std::function<Weights(const Checkpoint&)>;

  [[nodiscard]] Candidates candidates(const Checkpoint& input, const Weights& weights) const {
    Candidates chosen{&input, {}};
    for (const Weights::Item& item : weights.items) {
      const Entry& entry = input.entries[item.entry];
      const bool never_averaged = entry.role == Role::bookkeeping || is_serialised_state(entry);
      if (!never_averaged && filter_.passes(item.name)) chosen.items.push_back(item);
    }
    return chosen;
  }

  // Throws unless every input has the same names.
  [[nodiscard]] MatchedSet match(const Weights& own, const FindSet& find) const {
    const Candidates chosen = candidates(donor_, own);
    MatchedSet set = {.items = chosen.items};
    set.counterparts.resize(set.items.size());
    for (const CheckpointPtr& input : inputs_) {
      const std::vector<const Entry*> found = match_names(chosen, candidates(*input, find(*input)));
      for (size_t i = 0; i < found.size(); ++i) set.counterparts[i].push_back(found[i]);
    }
    return set;
  }

  void add_set(const Weights& own, const MatchedSet& set, bool is_side_file) {
    quantised_ = find_quantised(donor_, own);
    for (const Weights::Item& item : own.items) taken_[item.entry] = true;
    for (size_t i = 0; i < set.items.size(); ++i) {
      plan_.values[set.items[i].entry] = decide(set.items[i], set.counterparts[i], is_side_file);
    }
  }

  // Unlike the model, a further set that the inputs do not share is no error. It is left over, and
  // so gets a warning.
  void add_further_set(const std::string& key, const FindSet& find, bool is_side_file) {
    Weights own;
    MatchedSet set;
    try {
      own = find(donor_);
      set = match(own, find);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::selection && error.kind() != ErrorKind::mismatch) throw;
      return;
    }
    if (!std::ranges::all_of(set.counterparts, are_alike)) return;
    add_set(own, set, is_side_file);
    plan_.keys.push_back(key);
  }

  [[nodiscard]] bool follows_loader() const {
    return reach_ == Reach::model_and_copy && options_.keys.empty() &&
           !recognise(donor_.path, donor_.metadata).preferred_key.empty();
  }

  // What the loader reads from the output is the mean of what it reads from each input. So where
  // the donor has only a model, its counterpart may be another input's EMA.
  void add_model() {
    const bool is_loaded =
        follows_loader() && find_loaded_weights(donor_).keys == plan_.weights.keys;
    const auto find = [&](const Checkpoint& input) {
      return is_loaded ? find_loaded_weights(input) : find_weights(input, options_.keys);
    };
    add_set(plan_.weights, match(plan_.weights, find), false);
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
      if (file.is_for_resuming && options_.drop_optimizer) continue;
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
      if (is_parameter && has_no_data && filter_.passes(name)) empty.push_back(name);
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
    if (own.role == Role::optimizer && options_.drop_optimizer) {
      fail(ErrorKind::usage, "--key selects {}, which --drop-optimizer drops", quote(own.name));
    }
    if (const std::optional<std::string> what = why_not_numbers(item.entry, entries)) {
      require_agreement(item.name, own, entries, *what);
      return nullptr;
    }
    Value value{.name = item.name,
                .dtype = own.tensor()->dtype(),
                .may_hold_anything = is_uninitialised(item.name)};
    std::string identity;
    for (size_t i = 0; i < entries.size(); ++i) {
      check_compatible(item.name, *own.tensor(), *entries[i]->tensor(), *inputs_[i]);
      value.sources.push_back(entries[i]->tensor());
      identity += entries[i]->tensor()->identity();
    }
    if (is_lora_scale(item.name) && !all_agree(own, entries))
      differing_scales_.push_back(item.name);

    const Family family = family_of(value.dtype);
    if (family == Family::boolean || family == Family::integer) {
      // A counter differs as a matter of course. An array is more likely to hold indexes or a mask.
      const bool is_array = volume(value.shape()) > 1 && !is_random_state(item.name);
      if (is_array && !options_.integers && !all_agree(own, entries))
        differing_arrays_.push_back(item.name);
      const Integers usual =
          donor_.format.keeps_integers || is_side_file ? Integers::keep : Integers::mean;
      if (family == Family::boolean || options_.integers.value_or(usual) == Integers::keep)
        return nullptr;
    }
    if (family == Family::real) {
      // A side file may be a variant in a dtype of its own, which its name or its index states.
      if (!is_side_file) value.dtype = plan_.cast.value_or(value.dtype);
      value.is_variance = is_variance(item.name);
    }
    ValuePtr& shared = by_identity_[identity];
    if (!shared) shared = std::make_shared<Value>(std::move(value));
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
      check_interrupt(options_.run);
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
    const auto reject = [&](std::string_view expected, std::string_view found) {
      fail(ErrorKind::mismatch,
           "{} is {} in {}, but {} in {}\n  Are they from the same model? To keep the donor's "
           "values for it, name it with --exclude",
           quote(name), expected, quote(donor_.path.native()), found, quote(input.path.native()));
    };
    if (own.shape() != other.shape()) reject(to_string(own.shape()), to_string(other.shape()));
    if (own.dtype() == other.dtype()) return;
    if (family_of(own.dtype()) != family_of(other.dtype())) {
      reject(name_of(own.dtype()), name_of(other.dtype()));
    }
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
      plan_.diagnostics.add(Code::lora_scaling, "the inputs scale LoRA's update differently, by {}",
                            quote_some(differing_scales_));
    }
    const auto& items = plan_.weights.items;
    for (const auto* expressions : {&options_.include, &options_.exclude}) {
      for (const std::string& expression : *expressions) {
        const Pattern pattern(expression);
        if (std::ranges::any_of(items,
                                [&](const auto& item) { return pattern.occurs_in(item.name); })) {
          continue;
        }
        plan_.diagnostics.add(Code::unmatched_pattern,
                              "{} matches no tensor. Their names are like {}", quote(expression),
                              quote(items.front().name));
      }
    }
    const auto is_averaged_factor = [&](const Weights::Item& item) {
      return plan_.values[item.entry] && is_lora_factor(item.name);
    };
    if (inputs_.size() > 1 && std::ranges::any_of(items, is_averaged_factor)) {
      plan_.diagnostics.add(
          Code::lora_factors,
          "LoRA's factors are averaged one by one, which is not the mean of their products. It is "
          "close for nearby checkpoints of one run");
    }
  }

  std::span<const CheckpointPtr> inputs_;
  size_t donor_index_;
  const Checkpoint& donor_;
  const AverageOptions& options_;
  Reach reach_;
  NameFilter filter_;
  Plan plan_;
  std::vector<bool> taken_;  // The donor's entries that are in a set, even if they are excluded.
  std::unordered_map<size_t, std::string_view> quantised_;  // Of the current set.
  std::unordered_map<std::string, ValuePtr> by_identity_;
  std::map<std::string, std::vector<std::string>> other_dtypes_;
  std::vector<std::string> differing_arrays_;
  std::vector<std::string> differing_scales_;
};

}  // namespace

Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options,
               Reach reach) {
  return Planner(inputs, donor, options, reach).run();
}

}  // namespace ckavg
