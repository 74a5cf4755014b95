// Divides a checkpoint's tensors into sets, and tells from the checkpoint alone what each set is.
// Comparing the inputs may add to that: see further_sets.h.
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
  /// key says which is.
  std::vector<ClassifiedSet> sets;

  /// The keys of the optimizers that only their structure shows, and that the format therefore
  /// needs to be told of in order to drop them.
  std::vector<std::string> optimizer_keys;

  /// The names of the tensors that lie under the model's key but are not the model's, such as the
  /// loss beside a bare state dict.
  std::vector<std::string> strays_in_model;

  /// Whether a tensor's name is within one of `optimizer_keys`.
  [[nodiscard]] bool is_in_optimizer(std::string_view name) const;

  /// The keys of the sets of weights.
  [[nodiscard]] std::vector<std::string> weight_keys() const;
};

/// Reads a small sample of the values where the structure alone leaves a doubt.
Classification classify(const Checkpoint& checkpoint);

/// The form in which results and `inspect` show a set. Nothing is counted as averaged yet.
TensorSet describe_set(const ClassifiedSet& set);

}  // namespace ckavg
