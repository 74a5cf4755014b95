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
#include "frameworks/weights.h"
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

// Transformer Engine pickles its state into a tensor of bytes.
bool is_serialised_state(const Entry& entry) {
  return entry.name.ends_with("_extra_state") && entry.tensor() != nullptr &&
         entry.tensor()->dtype() == DType::uint8;
}

class Planner {
 public:
  Planner(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options)
      : inputs_(inputs),
        donor_(*inputs[donor]),
        options_(options),
        filter_(options),
        average_integers_(options.integers ? *options.integers == Integers::mean
                                           : !donor_.format.keeps_integers) {
    plan_.weights = find_weights(donor_, options.keys);
    plan_.values.resize(donor_.entries.size());
    if (!options.dtype.empty()) plan_.cast = parse_floating_dtype(options.dtype);
    quantised_ = find_quantised(donor_, plan_.weights);
  }

  Plan run() && {
    const Candidates own = candidates(donor_, plan_.weights);
    std::vector<std::vector<const Entry*>> matches;
    for (const CheckpointPtr& input : inputs_) {
      matches.push_back(match_names(own, candidates(*input, find_weights(*input, options_.keys))));
    }
    for (size_t i = 0; i < own.items.size(); ++i) {
      std::vector<const Entry*> entries;
      entries.reserve(matches.size());
      for (const auto& match : matches) entries.push_back(match[i]);
      plan_.values[own.items[i].entry] = decide(own.items[i], entries);
    }
    if (std::ranges::count(plan_.values, nullptr) == std::ssize(plan_.values)) {
      fail(ErrorKind::selection,
           "nothing in {} would be averaged: its tensors are all excluded, or of a kind that is "
           "kept",
           quote(donor_.path.native()));
    }
    follow_aliases();
    add_warnings();
    return std::move(plan_);
  }

 private:
  [[nodiscard]] Candidates candidates(const Checkpoint& input, const Weights& weights) const {
    Candidates chosen{&input, {}};
    for (const Weights::Item& item : weights.items) {
      const Entry& entry = input.entries[item.entry];
      const bool never_averaged = entry.role == Role::bookkeeping || is_serialised_state(entry);
      if (!never_averaged && filter_.passes(item.name)) chosen.items.push_back(item);
    }
    return chosen;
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
      if (is_attribute(entry) && entry.tensor() != nullptr) {
        plan_.values[i] = means[entry.tensor()->identity()];
      }
    }
  }

  ValuePtr decide(const Weights::Item& item, const std::vector<const Entry*>& entries) {
    const Entry& own = donor_.entries[item.entry];
    if (own.role == Role::optimizer && options_.drop_optimizer) {
      fail(ErrorKind::usage, "--key selects {}, which --drop-optimizer drops", quote(own.name));
    }
    if (const std::optional<std::string> what = why_not_numbers(item.entry, entries)) {
      require_agreement(item.name, own, entries, *what);
      return nullptr;
    }
    Value value{item.name, own.tensor()->dtype(), {}};
    std::string identity;
    for (size_t i = 0; i < entries.size(); ++i) {
      check_compatible(item.name, *own.tensor(), *entries[i]->tensor(), *inputs_[i]);
      value.sources.push_back(entries[i]->tensor());
      identity += entries[i]->tensor()->identity();
    }
    const Family family = family_of(value.dtype);
    if (family == Family::boolean || (family == Family::integer && !average_integers_)) {
      return nullptr;
    }
    if (family == Family::real) value.dtype = plan_.cast.value_or(value.dtype);

    ValuePtr& shared = by_identity_[identity];
    if (!shared) shared = std::make_shared<Value>(std::move(value));
    return shared;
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
    const auto is_lora_factor = [&](const Weights::Item& item) {
      return plan_.values[item.entry] &&
             (contains(item.name, "lora_A") || contains(item.name, "lora_down") ||
              contains(item.name, "lora.down"));
    };
    if (inputs_.size() > 1 && std::ranges::any_of(items, is_lora_factor)) {
      plan_.diagnostics.add(
          Code::lora_factors,
          "LoRA's factors are averaged one by one, which is not the mean of their products. It is "
          "close for nearby checkpoints of one run");
    }
  }

  std::span<const CheckpointPtr> inputs_;
  const Checkpoint& donor_;
  const AverageOptions& options_;
  NameFilter filter_;
  bool average_integers_;
  Plan plan_;
  std::unordered_map<size_t, std::string_view> quantised_;
  std::unordered_map<std::string, ValuePtr> by_identity_;
  std::map<std::string, std::vector<std::string>> other_dtypes_;
};

}  // namespace

Plan make_plan(std::span<const CheckpointPtr> inputs, size_t donor, const AverageOptions& options) {
  return Planner(inputs, donor, options).run();
}

}  // namespace ckavg
