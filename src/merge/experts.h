// LoRA on the parameters of a mixture of experts, which PEFT calls `target_parameters`.
//
// In memory such a parameter has a matrix for each of E experts. Its factors are A, of [E * rank,
// in], and B, of [out, E * rank]. Expert e has rows e * rank onwards of A, but columns e, e + E, e
// + 2E... of B. The base's files may hold the parameter whole, or as one or two matrices for each
// expert.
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

  /// The modules that are on a parameter of two axes, such as a router's, and that parameter's
  /// name. They are merged as a linear layer is.
  std::map<const Module*, std::string> matrices;
};

/// Empty for most adapters. Throws if a parameter has no place, or if it is unclear which way round
/// the update of a square one goes.
ExpertUpdates find_expert_updates(const AdapterFile& adapter, BaseModel& base);

}  // namespace ckavg::merging
