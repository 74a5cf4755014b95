// A LoRA adapter as a list of modules. Each module changes one weight of a base model, by adding
// the product of the module's factors times the module's scale.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "frameworks/lora.h"
#include "model/checkpoint.h"
#include "plan/matching.h"

namespace ckavg {

struct LoraModule {
  std::string name;
  const Entry* a = nullptr;  ///< The factor A, whose first axis is the rank.
  const Entry* b = nullptr;  ///< The factor B, whose second axis is the rank.

  // The next three may be null. frameworks/lora.h describes each.
  const Entry* middle = nullptr;
  const Entry* bias = nullptr;
  const Entry* alpha = nullptr;

  [[nodiscard]] uint64_t rank() const { return a->tensor()->shape().front(); }

  /// Returns the tensors that the update is computed from, except `alpha` and any that are absent.
  [[nodiscard]] std::vector<const Entry*> factors() const;
};

/// All the modules in one input, whether or not they are averaged. An Adapter must not outlive its
/// checkpoint.
class Adapter {
 public:
  /// Finds the pairs of factors among the checkpoint's weights. There may be none.
  explicit Adapter(const Checkpoint& checkpoint);

  [[nodiscard]] const std::vector<LoraModule>& modules() const { return modules_; }

  /// Returns the module that has `a` as its first factor, or null.
  [[nodiscard]] const LoraModule* module_with(const Entry& a) const;

  /// Returns the module's scale, from the module's `alpha` tensor if present, and otherwise from
  /// the adapter's config.
  double scale_of(const LoraModule& module);

  /// Returns the config that describes the module. Throws if there is none, or if the config is not
  /// for plain LoRA.
  const lora::Config& config_of(const LoraModule& module);

 private:
  const Checkpoint* checkpoint_;
  std::vector<LoraModule> modules_;
  std::unordered_map<const Entry*, size_t> by_first_factor_;
  std::map<std::filesystem::path, lora::Config> configs_;
};

/// Returns whether the checkpoint holds an adapter's factors, or is a folder that has an adapter's
/// config and no model's config.
bool is_adapter(const Checkpoint& checkpoint);

/// Throws, and points to --base, if some inputs are adapters and others are whole models.
void refuse_base_beside_adapter(std::span<const CheckpointPtr> inputs);

/// Returns the value of a module's `alpha`, which must be present.
double read_alpha(const LoraModule& module);

/// Returns the path of the adapter's config that describes `entry`, relative to the checkpoint's
/// folder.
std::filesystem::path config_name_for(const Entry& entry);

/// Throws if `set` holds embedding rows that were trained for a few tokens, and the inputs trained
/// different tokens.
void check_trained_tokens(std::span<const CheckpointPtr> inputs, size_t donor,
                          const MatchedSet& set);

}  // namespace ckavg
