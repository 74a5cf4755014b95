// Divides a checkpoint's tensors into sets, and tells from the checkpoint alone what each set is.
// Comparing the inputs may refine the result: see further_sets.h.
#pragma once

#include <string>
#include <vector>

#include "ckavg/average.h"
#include "model/checkpoint.h"

namespace ckavg {

struct ClassifiedSet {
  std::string key;
  Role role = Role::weight;
  std::string reason;
  std::vector<size_t> entries;
  bool is_model = false;
};

struct Classification {
  /// Each entry is in one set. No set is the model if neither the format, the framework nor a usual
  /// key identifies the model.
  std::vector<ClassifiedSet> sets;

  /// The keys of the optimizers that were recognised only by their structure. The format needs
  /// these keys in order to drop those optimizers.
  std::vector<std::string> optimizer_keys;

  /// The names of the tensors that lie under the model's key but are not the model's, such as the
  /// loss beside a bare state dict.
  std::vector<std::string> strays_in_model;

  /// Returns whether a tensor's name is within one of `optimizer_keys`.
  [[nodiscard]] bool is_in_optimizer(std::string_view name) const;

  /// Returns the keys of the sets of weights.
  [[nodiscard]] std::vector<std::string> weight_keys() const;
};

/// Classifies every entry. Reads a small sample of the values where the structure alone is
/// ambiguous.
Classification classify(const Checkpoint& checkpoint);

/// Converts a set to the form that results and `inspect` show, with a count of 0 averaged tensors.
TensorSet describe_set(const ClassifiedSet& set);

}  // namespace ckavg
