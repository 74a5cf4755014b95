// A LoRA adapter as a list of modules. Each module changes one weight of a base model, by the
// product of its factors times its scale.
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
  const Entry* a = nullptr;  ///< Its first axis is the rank.
  const Entry* b = nullptr;  ///< Its second axis is the rank.

  // These may be null. frameworks/lora.h describes them.
  const Entry* middle = nullptr;
  const Entry* bias = nullptr;
  const Entry* alpha = nullptr;

  [[nodiscard]] uint64_t rank() const { return a->tensor()->shape().front(); }

  /// The tensors that the update is computed from, other than `alpha`. Absent ones are left out.
  [[nodiscard]] std::vector<const Entry*> factors() const;
};

/// All the modules in one input, whether or not they are averaged. An Adapter must not outlive its
/// checkpoint.
class Adapter {
 public:
  /// Finds the pairs of factors among the checkpoint's weights. There may be none.
  explicit Adapter(const Checkpoint& checkpoint);

  [[nodiscard]] const std::vector<LoraModule>& modules() const { return modules_; }

  /// The module that has `a` as its first factor, or null.
  [[nodiscard]] const LoraModule* module_with(const Entry& a) const;

  /// Reads the scale from the module's `alpha` if it has one, and otherwise from its config.
  double scale_of(const LoraModule& module);

  /// Throws if there is no config for the module, or if the config is not of plain LoRA.
  const lora::Config& config_of(const LoraModule& module);

 private:
  const Checkpoint* checkpoint_;
  std::vector<LoraModule> modules_;
  std::unordered_map<const Entry*, size_t> by_first_factor_;
  std::map<std::filesystem::path, lora::Config> configs_;
};

/// Whether the checkpoint holds an adapter's factors, or is a folder with an adapter's config
/// alone.
bool is_adapter(const Checkpoint& checkpoint);

/// Throws, and points to --base, if some inputs are adapters and others are whole models.
void refuse_base_beside_adapter(std::span<const CheckpointPtr> inputs);

/// The value of a module's `alpha`, which must be present.
double read_alpha(const LoraModule& module);

/// The name of the adapter's config for this tensor, within its checkpoint's folder.
std::filesystem::path config_name_for(const Entry& entry);

/// Throws if `set` has rows that adapters train for a few tokens, and the inputs' tokens differ.
void check_trained_tokens(std::span<const CheckpointPtr> inputs, size_t donor,
                          const MatchedSet& set);

}  // namespace ckavg
