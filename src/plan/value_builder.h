#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "plan/matching.h"
#include "plan/plan.h"
#include "plan/vocabulary.h"

namespace ckavg {

/// Returns whether a dtype is floating and below 32 bits, so that small updates would round away.
inline bool is_narrow(DType dtype) {
  return family_of(dtype) == Family::real && size_of(dtype) < 4;
}

/// Builds the output value of each matched tensor: the weighted sum of the same tensor in every
/// input (its counterparts), or null to keep the tensor of the donor, the input that the output
/// copies. Throws if the counterparts cannot be averaged.
class ValueBuilder {
 public:
  /// All the arguments but `weights` must outlive the builder.
  ValueBuilder(std::span<const CheckpointPtr> inputs, size_t donor, const Recipe& recipe,
               std::shared_ptr<const Arithmetic> weights, Plan& plan);

  /// Sets the plan's values for the items of `set`. Items for which `skip` returns true are left
  /// alone.
  void add_set(const MatchedSet& set, bool is_side_file,
               const std::function<bool(const Entry&)>& skip);

  /// Returns true if tensors of integers are averaged, and false if they keep the donor's values.
  [[nodiscard]] bool averages_integers(bool is_side_file) const;

  /// Adds the warnings that were gathered over all the sets to the plan.
  void finish();

 private:
  using Entries = std::vector<const Entry*>;

  ValuePtr build(const std::string& name, const Entry& own, const Entries& entries,
                 bool is_side_file);
  ValuePtr build_among(const std::string& name, const Tensor& own, const Entries& entries);
  bool averages_integers(const std::string& name, const Entry& own, const Entries& entries,
                         bool is_side_file);
  ValuePtr keep(const std::string& name, const Entry& own, const Entries& entries,
                bool is_side_file);
  Sum keep_alpha(const std::string& name, const Entry& own, const Entries& entries);
  DType output_dtype(const Tensor& own, bool is_side_file);
  [[nodiscard]] std::optional<std::string> describe_if_not_numeric(const MatchedSet& set,
                                                                   size_t item) const;
  void require_agreement(const std::string& name, const Entry& own, const Entries& entries,
                         std::string_view what) const;
  void check_compatible(const std::string& name, const Tensor& own, const Tensor& other,
                        const Checkpoint& input);

  std::span<const CheckpointPtr> inputs_;
  const Checkpoint& donor_;
  const Recipe& recipe_;
  std::shared_ptr<const Arithmetic> weights_;
  Plan& plan_;
  Vocabularies vocabularies_;

  std::unordered_set<const Entry*> lora_alphas_;
  std::unordered_map<std::string, ValuePtr> by_identity_;  // Tied names get one value.
  bool has_adapter_ = false;
  bool is_widened_ = false;

  // The names of tensors to warn of.
  // By the text that describes the mismatch.
  std::map<std::string, std::vector<std::string>> other_dtypes_;
  std::vector<std::string> differing_arrays_;
  std::vector<std::string> differing_alphas_;
  std::vector<std::string> scaled_whole_;
};

}  // namespace ckavg
