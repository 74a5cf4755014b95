// LoRA on the parameters of a mixture of experts, which PEFT calls `target_parameters`.
//
// In memory such a parameter has a matrix for each of E experts. The parameter's factors are A, of
// shape `[E * rank, in]`, and B, of shape `[out, E * rank]`. Expert e has `rank` consecutive rows
// of A from row `e * rank`, but the columns `e, e + E, e + 2E...` of B. The base's files may hold
// the parameter whole, or as one or two matrices for each expert.
#pragma once

#include <vector>

#include "merge/adapter_file.h"

namespace ckavg::merging {

struct PlacedUpdate {
  size_t place;
  Update update;
  const Module* module;
  bool has_experts = false;
};

struct ExpertUpdates {
  std::vector<PlacedUpdate> updates;

  /// Maps each module that targets a two-dimensional parameter, such as a router's, to that
  /// parameter's name. Such a module is merged like a linear layer.
  std::map<const Module*, std::string> matrices;
};

/// Returns the updates for the adapter's `target_parameters`, which most adapters do not have.
/// Throws if a parameter does not fit the base, or if nothing shows whether the update of a square
/// parameter is transposed.
ExpertUpdates find_expert_updates(const AdapterFile& adapter, BaseModel& base);

}  // namespace ckavg::merging
