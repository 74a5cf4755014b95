#include "plan/value_builder.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "engine/convert.h"
#include "engine/engine.h"
#include "engine/reduction.h"
#include "frameworks/tensor_names.h"
#include "plan/adapter.h"

namespace ckavg {
namespace {

bool all_agree(const Entry& own, const std::vector<const Entry*>& entries) {
  return std::ranges::all_of(
      entries, [&](const Entry* entry) { return entry == &own || same_contents(own, *entry); });
}

// Returns whether `dtype` holds every element exactly. An alpha of 9 would be 8 in float8, for
// example.
bool survives_cast(const Tensor& tensor, DType dtype) {
  if (dtype == tensor.dtype()) return true;
  bool is_exact = false;
  reduce_samples(std::vector{Region::whole({&tensor})},
                 [&](size_t /*region*/, std::span<const Numbers> read) {
                   std::string bytes(read[0].size() * size_of(dtype), '\0');
                   std::vector<double> rounded(read[0].size());
                   encode(dtype, read[0], bytes.data());
                   decode(dtype, bytes.data(), rounded);
                   is_exact = std::ranges::equal(rounded, read[0]);
                 });
  return is_exact;
}

// Returns whether an input is a running mean, kept either by `ckavg ring` or by a trainer.
bool reads_running_means(const Recipe& recipe) {
  return recipe.tensors.accumulates || recipe.weighing.rule.kind == Weighting::Kind::interval;
}

}  // namespace

ValueBuilder::ValueBuilder(std::span<const CheckpointPtr> inputs, size_t donor,
                           const Recipe& recipe, std::shared_ptr<const Arithmetic> weights,
                           Plan& plan)
    : inputs_(inputs),
      donor_(*inputs[donor]),
      recipe_(recipe),
      weights_(std::move(weights)),
      plan_(plan),
      vocabularies_(inputs, donor, recipe.tensors, plan) {
  const Adapter adapter(donor_);
  has_adapter_ = !adapter.modules().empty();
  for (const LoraModule& module : adapter.modules()) lora_alphas_.insert(module.alpha);
}

void ValueBuilder::add_set(const MatchedSet& set, bool is_side_file,
                           const std::function<bool(const Entry&)>& skip) {
  for (size_t i = 0; i < set.items.size(); ++i) {
    const auto& [name, index] = set.items[i];
    const Entry& own = donor_.entries[index];
    if (skip(own)) continue;
    if (own.role == Role::optimizer && recipe_.output.drop_optimizer) {
      fail(ErrorKind::usage, "--key selects {}, which --drop-optimizer drops", quote(own.name));
    }
    if (const std::optional<std::string> what = describe_if_not_numeric(set, i)) {
      require_agreement(name, own, set.counterparts[i], *what);
    } else if (!set.kept.empty() && set.kept.contains(own.tensor()->identity())) {
      plan_.values[index] = keep(name, own, set.counterparts[i], is_side_file);
    } else {
      plan_.values[index] = build(name, own, set.counterparts[i], is_side_file);
    }
  }
  for (const auto& [item, entries] : set.partial) {
    const Entry& own = donor_.entries[item.entry];
    const auto is_plain = [&](const Entry* entry) {
      return entry == nullptr || (entry->tensor() != nullptr && !set.quantised.contains(entry) &&
                                  family_of(entry->tensor()->dtype()) == Family::real);
    };
    if (!skip(own) && std::ranges::all_of(entries, is_plain))
      plan_.values[item.entry] = build_among(item.name, *own.tensor(), entries);
  }
}

// Returns the mean over the inputs that have the tensor, or null if their weights sum to 0.
ValuePtr ValueBuilder::build_among(const std::string& name, const Tensor& own,
                                   const Entries& entries) {
  Sum sum;
  std::vector<bool> present;
  std::string identity;
  for (size_t i = 0; i < entries.size(); ++i) {
    present.push_back(entries[i] != nullptr);
    sum.from.push_back(present.back() ? entries[i]->tensor() : &own);
    identity += present.back() ? sum.from.back()->identity() : "-";
    if (sum.from.back()->shape() != own.shape()) {
      fail(ErrorKind::mismatch,
           "{} is {} in {}, but {} in {}\n  To keep the donor's values for it, name it with "
           "--exclude",
           quote(name), to_string(own.shape()), quote(donor_.path.native()),
           to_string(sum.from.back()->shape()), quote(inputs_[i]->path.native()));
    }
    check_compatible(name, own, *sum.from.back(), *inputs_[i]);
  }
  const std::optional<Arithmetic> mean = weights_->among(present);
  if (!mean) return nullptr;
  sum.how = std::make_shared<Arithmetic>(*mean);
  ValuePtr& shared = by_identity_[identity];
  if (!shared) shared = Value::sum_of(name, output_dtype(own, false), own.shape(), std::move(sum));
  return shared;
}

ValuePtr ValueBuilder::build(const std::string& name, const Entry& own, const Entries& entries,
                             bool is_side_file) {
  const Tensor& tensor = *own.tensor();
  Sum sum{.how = weights_};
  std::string identity;
  for (size_t i = 0; i < entries.size(); ++i) {
    check_compatible(name, tensor, *entries[i]->tensor(), *inputs_[i]);
    sum.from.push_back(entries[i]->tensor());
    identity += entries[i]->tensor()->identity();
  }
  const Family family = family_of(tensor.dtype());
  const bool is_alpha = is_lora_scale(name) || lora_alphas_.contains(&own);
  if (is_alpha) {
    sum = keep_alpha(name, own, entries);
  } else if (has_adapter_ && !weights_->sums_to_one && family == Family::real &&
             !is_adapter_factor(name)) {
    scaled_whole_.push_back(name);
  }
  const bool is_whole_number = family == Family::boolean || family == Family::integer;
  if (is_whole_number && !averages_integers(name, own, entries, is_side_file)) return nullptr;

  const DType dtype = output_dtype(tensor, is_side_file);
  if (is_alpha && !survives_cast(tensor, dtype)) {
    plan_.corrections.insert("kept-alpha");
    return nullptr;
  }
  ValuePtr& shared = by_identity_[identity];
  if (shared) return shared;
  shared =
      std::make_shared<Value>(Value{.name = name,
                                    .dtype = dtype,
                                    .shape = tensor.shape(),
                                    .op = std::move(sum),
                                    .allows_nan = is_uninitialised(name),
                                    .is_variance = family == Family::real && is_variance(name)});
  shared = vocabularies_.limit_to_shared_rows(shared, tensor);
  return shared;
}

// Returns the value of a tensor that must not be averaged: the donor's tensor or, if the donor has
// a weight of 0, that of the input with the largest weight. Returns null if the donor's tensor can
// be kept without a cast.
ValuePtr ValueBuilder::keep(const std::string& name, const Entry& own, const Entries& entries,
                            bool is_side_file) {
  plan_.corrections.insert("kept-invariant");
  const std::vector<double>& factors = weights_->factors;
  const auto donor = static_cast<size_t>(std::ranges::find(entries, &own) - entries.begin());
  const auto heaviest = static_cast<size_t>(std::ranges::max_element(factors) - factors.begin());
  const Tensor* source = entries[weights_->includes(donor) ? donor : heaviest]->tensor();
  const DType dtype = output_dtype(*own.tensor(), is_side_file);
  if (source == own.tensor() && dtype == source->dtype()) return nullptr;
  ValuePtr& shared = by_identity_["kept " + source->identity()];
  if (shared) return shared;
  const Sum alone = {{source}, std::make_shared<Arithmetic>(Arithmetic::uniform(1))};
  return shared = dtype == source->dtype() ? Value::copy_of(name, *source)
                                           : Value::sum_of(name, dtype, source->shape(), alone);
}

// LoRA's alpha is a setting and not a weight, and summing it would scale the update a second time.
// The result is still a Sum, of the donor's alpha alone, so that --dtype can apply.
Sum ValueBuilder::keep_alpha(const std::string& name, const Entry& own, const Entries& entries) {
  const bool agrees = all_agree(own, entries);
  if (!agrees) differing_alphas_.push_back(name);
  if (!agrees || !weights_->sums_to_one) plan_.corrections.insert("kept-alpha");
  return {{own.tensor()}, std::make_shared<Arithmetic>(Arithmetic::uniform(1))};
}

// Returns whether a tensor of integers or booleans is averaged. If not, the tensor keeps the
// donor's values.
bool ValueBuilder::averages_integers(const std::string& name, const Entry& own,
                                     const Entries& entries, bool is_side_file) {
  const std::optional<Integers>& asked = recipe_.tensors.integers;
  // A counter is expected to differ between inputs. An array is more likely to hold indexes or a
  // mask.
  const bool is_array = volume(own.tensor()->shape()) > 1 && !is_random_state(name);
  if (is_array && !asked && !all_agree(own, entries)) differing_arrays_.push_back(name);
  if (own.tensor()->dtype() == DType::boolean) return false;
  return averages_integers(is_side_file);
}

bool ValueBuilder::averages_integers(bool is_side_file) const {
  if (recipe_.tensors.integers) return *recipe_.tensors.integers == Integers::mean;
  return !donor_.format.keeps_integers && !is_side_file && !reads_running_means(recipe_);
}

DType ValueBuilder::output_dtype(const Tensor& own, bool is_side_file) {
  if (family_of(own.dtype()) != Family::real) return own.dtype();
  // A side file may be a variant in a dtype of its own, which its name or its index states.
  DType dtype = is_side_file ? own.dtype() : plan_.cast.value_or(own.dtype());
  if (recipe_.tensors.accumulates && is_narrow(dtype)) dtype = DType::float32;
  is_widened_ = is_widened_ || (!is_side_file && dtype != own.dtype());
  return dtype;
}

// Returns a description of the item for an error message, if in some input the item's elements are
// not plain numbers.
std::optional<std::string> ValueBuilder::describe_if_not_numeric(const MatchedSet& set,
                                                                 size_t item) const {
  std::vector<const Entry*> entries = set.counterparts[item];
  entries.push_back(&donor_.entries[set.items[item].entry]);
  for (const Entry* entry : entries) {
    if (const auto scheme = set.quantised.find(entry); scheme != set.quantised.end()) {
      return fmt::format("part of a quantised weight ({})", scheme->second);
    }
    if (const auto* opaque = std::get_if<Opaque>(&entry->data)) return opaque->what;
    const DType dtype = entry->tensor()->dtype();
    if (family_of(dtype) == Family::codes)
      return fmt::format("a tensor of {} codes", name_of(dtype));
  }
  return std::nullopt;
}

void ValueBuilder::require_agreement(const std::string& name, const Entry& own,
                                     const Entries& entries, std::string_view what) const {
  for (size_t i = 0; i < entries.size(); ++i) {
    check_interrupt(recipe_.execution.run);
    if (entries[i] == &own || same_contents(own, *entries[i])) continue;
    fail(ErrorKind::unsupported,
         "{} is {}, and differs between {} and {}\n  The mean of its stored numbers is not the "
         "mean of what they stand for. Average checkpoints of plain, unquantised tensors, or keep "
         "the donor's with --exclude",
         quote(name), what, quote(donor_.path.native()), quote(inputs_[i]->path.native()));
  }
}

void ValueBuilder::check_compatible(const std::string& name, const Tensor& own, const Tensor& other,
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
  if (own.shape() != other.shape() && !(is_resized && recipe_.tensors.align)) {
    std::string_view advice;
    if (is_resized)
      advice =
          "\n  If one input has added to the vocabulary, --align averages the rows that both have";
    if (contains(name, "lora")) advice = "\n  For adapters of different ranks, add --lora exact";
    reject(to_string(own.shape()), to_string(other.shape()), advice);
  }
  if (own.dtype() == other.dtype()) return;
  if (family_of(own.dtype()) != family_of(other.dtype())) {
    reject(name_of(own.dtype()), name_of(other.dtype()), "");
  }
  // A running mean is wider than the model on purpose.
  if (reads_running_means(recipe_)) return;
  other_dtypes_[fmt::format("{} has {} where the donor has {}", quote(input.path.native()),
                            name_of(other.dtype()), name_of(own.dtype()))]
      .push_back(name);
}

void ValueBuilder::finish() {
  if (is_widened_ && !plan_.cast) plan_.cast = DType::float32;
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
  if (!differing_alphas_.empty()) {
    plan_.diagnostics.add(Code::lora_scaling,
                          "the inputs scale LoRA's update differently, by {}. The output has the "
                          "donor's scale. To apply each input's own scale, add --lora exact",
                          quote_some(differing_alphas_));
  }
  // Weights that do not sum to 1 are meant to scale an adapter's update. But a tensor that the
  // adapter holds whole, such as a head, is not an update, and scaling the whole tensor is not the
  // same as scaling its change from the base.
  if (!scaled_whole_.empty()) {
    plan_.diagnostics.add(Code::lora_scaling,
                          "the weights do not sum to 1, so they also scale the tensors that the "
                          "adapter holds whole: {}. To keep the donor's, name them with --exclude",
                          quote_some(scaled_whole_));
  }
}

}  // namespace ckavg
