// --lora exact. The weighted sum of several updates is itself one update of a higher rank:
//
//   w1 s1 B1 A1 + w2 s2 B2 A2  =  [w1 s1 B1, w2 s2 B2] [A1; A2]
//
// where w is an input's weight and s its scale. So the factors A are stacked, and the factors B are
// scaled and set side by side.
#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "plan/adapter.h"
#include "plan/plan.h"

namespace ckavg {

/// Plans the joined factors and the rewritten configs. Call `add_set` for each set of weights, and
/// then `finish`.
class ExactLora {
 public:
  /// The values and the new configs go into `plan`. All the arguments must outlive this object.
  /// Throws if the donor, the input whose structure the output keeps, has no LoRA module.
  ExactLora(std::span<const CheckpointPtr> inputs, size_t donor, const Arithmetic& weights,
            Plan& plan);

  /// Joins the modules whose factors are in `set`. A module that is in no set keeps the donor's
  /// factors and the donor's scale.
  void add_set(const MatchedSet& set);

  /// Returns whether an entry of the donor belongs to a module, and so must not get a plain mean.
  [[nodiscard]] bool is_in_module(const Entry& entry) const { return in_modules_.contains(&entry); }

  /// Stores the new configs in the plan. Throws if a config is needed but the output holds only
  /// weights.
  void finish(AveragedSets sets);

 private:
  // The same module in each input.
  using Modules = std::vector<const LoraModule*>;

  [[nodiscard]] Modules find_in_inputs(const LoraModule& own,
                                       const CounterpartsByEntry& counterparts) const;
  void refuse_unless_in_module(const Entry& entry) const;
  void join(const Modules& modules);
  void join_factor(const Modules& modules, const Entry* LoraModule::* factor,
                   std::initializer_list<size_t> rank_axes, std::span<const double> multipliers);
  void sum_biases(const Modules& modules, const std::vector<double>& multipliers);
  [[nodiscard]] ValuePtr scaled(const Entry& own, const std::vector<const Tensor*>& tensors,
                                const std::vector<double>& multipliers) const;
  void set_value(const Entry& own, ValuePtr value);
  std::string write_config(const std::filesystem::path& name, const LoraModule& member);

  std::span<const CheckpointPtr> inputs_;
  size_t donor_;
  const Arithmetic& weights_;
  Plan& plan_;
  std::vector<Adapter> adapters_;  // One for each input.
  std::unordered_set<const Entry*> in_modules_;
  std::unordered_map<const LoraModule*, uint64_t> joined_ranks_;  // By the donor's module.
};

}  // namespace ckavg
