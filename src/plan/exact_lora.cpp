#include "plan/exact_lora.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/tensor_names.h"

namespace ckavg {
namespace {

constexpr const char* kMergeFirst = "Merge each adapter into its base, and average those";

void check_is_floating(const Entry& factor, const Checkpoint& input) {
  const Tensor* tensor = factor.tensor();
  if (tensor != nullptr && family_of(tensor->dtype()) == Family::real) return;
  fail(ErrorKind::unsupported, "--lora exact scales floating factors, but {} is {} in {}",
       quote(factor.name), tensor != nullptr ? name_of(tensor->dtype()) : "no plain array",
       quote(input.path.native()));
}

}  // namespace

ExactLora::ExactLora(std::span<const CheckpointPtr> inputs, size_t donor, const Arithmetic& weights,
                     Plan& plan)
    : inputs_(inputs), donor_(donor), weights_(weights), plan_(plan) {
  for (const CheckpointPtr& input : inputs) adapters_.emplace_back(*input);
  for (const LoraModule& module : adapters_[donor].modules()) {
    for (const Entry* entry : module.factors()) in_modules_.insert(entry);
    if (module.alpha != nullptr) in_modules_.insert(module.alpha);
  }
  if (!in_modules_.empty()) return;
  for (const Entry& entry : inputs[donor]->entries) {
    if (is_adapter_factor(entry.name)) refuse_unless_in_module(entry);
  }
  fail(ErrorKind::unsupported, "--lora exact needs pairs of LoRA's factors, and {} has none",
       quote(inputs[donor]->path.native()));
}

void ExactLora::add_set(const MatchedSet& set) {
  const Checkpoint& donor = *inputs_[donor_];
  for (const Weights::Item& item : set.items) {
    if (is_dora_magnitude(item.name)) {
      fail(ErrorKind::unsupported,
           "{} shows that these are DoRA adapters, for which --lora exact has no form. {}",
           quote(item.name), kMergeFirst);
    }
    if (is_adapter_factor(item.name)) refuse_unless_in_module(donor.entries[item.entry]);
  }
  const CounterpartsByEntry counterparts = set.by_entry(donor);
  for (const LoraModule& own : adapters_[donor_].modules()) {
    if (const Modules modules = find_in_inputs(own, counterparts); !modules.empty()) join(modules);
  }
}

void ExactLora::refuse_unless_in_module(const Entry& entry) const {
  if (is_in_module(entry)) return;
  fail(ErrorKind::unsupported,
       "--lora exact needs pairs of LoRA's factors, and {} has a factor that is in none: {}. {}",
       quote(inputs_[donor_]->path.native()), quote(entry.name), kMergeFirst);
}

// Returns each input's counterpart of the donor's module `own`, or an empty list if none of the
// module's factors is to be averaged.
ExactLora::Modules ExactLora::find_in_inputs(const LoraModule& own,
                                             const CounterpartsByEntry& counterparts) const {
  const std::vector<const Entry*> factors = own.factors();
  const auto is_averaged = [&](const Entry* factor) { return counterparts.contains(factor); };
  if (std::ranges::none_of(factors, is_averaged)) return {};
  if (const auto left = std::ranges::find_if_not(factors, is_averaged); left != factors.end()) {
    fail(ErrorKind::usage,
         "--lora exact joins all of a module's factors or none, but {} is left out by --include or "
         "--exclude, or is not in every input. Leave out the whole module {}",
         quote((*left)->name), quote(own.name));
  }

  Modules modules;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    std::vector<const Entry*> matched;
    for (const Entry* factor : factors) matched.push_back(counterparts.at(factor)->at(i));
    const LoraModule* module = adapters_[i].module_with(*matched.front());
    if (module == nullptr || module->factors() != matched) {
      fail(ErrorKind::mismatch, "the factors of {} in {} do not make one module, as the donor's do",
           quote(own.name), quote(inputs_[i]->path.native()));
    }
    for (const Entry* factor : matched) check_is_floating(*factor, *inputs_[i]);
    modules.push_back(module);
  }
  return modules;
}

void ExactLora::join(const Modules& modules) {
  const LoraModule& own = *modules[donor_];
  uint64_t& rank = joined_ranks_[&own] = 0;
  for (const LoraModule* module : modules) rank += module->rank();

  // If the scale comes from a config, the config is rewritten with a scale of 1. If the scale comes
  // from an `alpha` tensor, the output keeps the donor's alpha. The output's scale is then alpha
  // over the new rank, and the multipliers must compensate.
  const double alpha = own.alpha != nullptr ? read_alpha(own) : 1;
  if (!std::isnormal(alpha)) {
    fail(ErrorKind::unsupported, "the donor's {} is {}", quote(own.alpha->name), alpha);
  }
  std::vector<double> multipliers;
  for (size_t i = 0; i < modules.size(); ++i) {
    if (own.alpha == nullptr && modules[i]->name != own.name)
      plan_.corrections.insert("renamed-module");
    double scale = adapters_[i].scale_of(*modules[i]);
    if (own.alpha != nullptr) scale = scale * static_cast<double>(rank) / alpha;
    multipliers.push_back(weights_.share(i) * scale);
    if (!(std::abs(multipliers.back()) < Arithmetic::kLargestTotal)) {
      fail(ErrorKind::unsupported, "{} scales the update of {} by {}",
           quote(inputs_[i]->path.native()), quote(modules[i]->name), scale);
    }
  }

  plan_.outdates_optimizer = true;
  const std::vector<double> ones(modules.size(), 1);
  join_factor(modules, &LoraModule::a, {0}, ones);
  join_factor(modules, &LoraModule::b, {1}, multipliers);
  if (own.middle != nullptr) {
    join_factor(modules, &LoraModule::middle, {0, 1}, ones);
    plan_.corrections.insert("middle-factor");
  }
  if (own.bias != nullptr) sum_biases(modules, multipliers);
}

// Concatenates the inputs' factors along each of `rank_axes`. With two such axes the result is
// block diagonal, so that each input's middle factor meets only its own A and B.
void ExactLora::join_factor(const Modules& modules, const Entry* LoraModule::* factor,
                            std::initializer_list<size_t> rank_axes,
                            std::span<const double> multipliers) {
  const Entry& own = *(modules[donor_]->*factor);
  const auto with_rank = [&](uint64_t rank) {
    Shape shape = own.tensor()->shape();
    shape.resize(std::max<size_t>(shape.size(), 2));
    for (const size_t axis : rank_axes) shape[axis] = rank;
    return shape;
  };
  uint64_t total = 0;
  for (const LoraModule* module : modules) total += module->rank();

  Join join;
  uint64_t start = 0;
  for (size_t i = 0; i < modules.size(); ++i) {
    const Tensor* tensor = (modules[i]->*factor)->tensor();
    const uint64_t rank = modules[i]->rank();
    if (tensor->shape() != with_rank(rank)) {
      fail(ErrorKind::mismatch, "{} is {} in {}, which does not fit the donor's base model",
           quote(own.name), to_string(tensor->shape()), quote(inputs_[i]->path.native()));
    }
    // An input of weight 0 adds zeros to B, and its A is zeroed too, because 0 times NaN is NaN.
    const ValuePtr value = scaled(own, {tensor}, {weights_.includes(i) ? multipliers[i] : 0});
    Box place = Box::whole(tensor->shape());
    for (const size_t axis : rank_axes) place.origin[axis] = start;
    join.blocks.push_back({place, value, Box::whole(tensor->shape())});

    const auto add_zeros = [&](uint64_t first_column, uint64_t columns) {
      place.origin[1] = first_column;
      place.extent[1] = columns;
      if (columns == 0) return;
      join.blocks.push_back(
          {place, Value::zeros(own.name, value->dtype, place.extent), Box::whole(place.extent)});
    };
    if (rank_axes.size() == 2) {
      add_zeros(0, start);
      add_zeros(start + rank, total - start - rank);
    }
    start += rank;
  }
  const DType dtype = join.blocks.front().value->dtype;
  set_value(own, Value::joined(own.name, dtype, with_rank(total), std::move(join)));
}

void ExactLora::sum_biases(const Modules& modules, const std::vector<double>& multipliers) {
  const LoraModule& own = *modules[donor_];
  std::vector<const Tensor*> biases;
  for (const LoraModule* module : modules) {
    biases.push_back(module->bias->tensor());
    if (biases.back()->shape() == Shape{own.b->tensor()->shape().front()}) continue;
    fail(ErrorKind::mismatch, "the shape of the bias {} does not fit its factor B",
         quote(own.bias->name));
  }
  set_value(*own.bias, scaled(*own.bias, biases, multipliers));
}

// Returns the sum of `tensors` times `multipliers`, in the output's dtype for the donor's entry
// `own`.
ValuePtr ExactLora::scaled(const Entry& own, const std::vector<const Tensor*>& tensors,
                           const std::vector<double>& multipliers) const {
  Arithmetic how = Arithmetic::multipliers(multipliers);
  how.sum_in_float64 = weights_.sum_in_float64;
  return Value::sum_of(own.name, plan_.cast.value_or(own.tensor()->dtype()),
                       tensors.front()->shape(),
                       {tensors, std::make_shared<Arithmetic>(std::move(how))});
}

void ExactLora::set_value(const Entry& own, ValuePtr value) {
  plan_.values[static_cast<size_t>(&own - inputs_[donor_]->entries.data())] = std::move(value);
}

// Returns the new text of the config file `name`. `member` is any module that the config describes.
std::string ExactLora::write_config(const std::filesystem::path& name, const LoraModule& member) {
  // The config must give every module its rank, even a module that is not averaged.
  for (const Entry& entry : inputs_[donor_]->entries) {
    if (entry.role == Role::weight && is_lora_factor(entry.name) &&
        config_name_for(entry) == name) {
      refuse_unless_in_module(entry);
    }
  }
  Adapter& donor = adapters_[donor_];
  std::vector<lora::ModuleSettings> settings;
  std::vector<lora::ModuleSettings> kept;
  for (const LoraModule& module : donor.modules()) {
    if (module.alpha != nullptr || config_name_for(*module.a) != name) continue;
    if (const auto rank = joined_ranks_.find(&module); rank != joined_ranks_.end()) {
      settings.push_back({module.name, rank->second, static_cast<double>(rank->second)});
    } else {
      kept.push_back({module.name, module.rank(),
                      donor.scale_of(module) * static_cast<double>(module.rank())});
      plan_.corrections.insert("kept-module");
    }
  }
  settings.insert(settings.end(), kept.begin(), kept.end());
  return donor.config_of(member).describing(std::move(settings));
}

void ExactLora::finish(AveragedSets sets) {
  uint64_t largest_rank = 0;
  for (const LoraModule& module : adapters_[donor_].modules()) {
    // If the patterns leave out every module, the config is still written, so that the output has
    // the same form whatever the patterns select.
    const auto joined = joined_ranks_.find(&module);
    if (joined == joined_ranks_.end() && !joined_ranks_.empty()) continue;
    if (joined != joined_ranks_.end()) largest_rank = std::max(largest_rank, joined->second);
    const std::filesystem::path name = config_name_for(*module.a);
    if (module.alpha != nullptr || plan_.texts.contains(name)) continue;
    plan_.texts[name] = write_config(name, module);
  }
  if (!plan_.texts.empty() && sets == AveragedSets::weights_alone) {
    fail(ErrorKind::usage,
         "--lora exact changes the adapter's config, so the output must be a folder that holds "
         "both. Leave out --format, and give the output a name with no suffix");
  }
  if (joined_ranks_.empty()) return;
  plan_.diagnostics.add(
      Code::lora_rank,
      "the exact adapter has a rank of up to {}. Any optimizer is left out, as it would not fit",
      largest_rank);
}

}  // namespace ckavg
