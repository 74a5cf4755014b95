// Recognises an optimizer's state by its structure, whatever keys the state is under.
//
// An optimizer keeps several tensors for each parameter, in that parameter's shape. Each kind of
// tensor, such as Adam's first moments, is a "slot". Optimizers nest their slots in two ways:
//
//   by parameter   {"state": [{"m": W, "v": W}, {"m": b, "v": b}]}
//   by slot        {"m": {"weight": W, "bias": b}, "v": {"weight": W, "bias": b}}
//
// Two EMAs or two critics are nested the same way, so a sample of the values must agree too: a
// second moment has no negative element, and moments are much smaller than the weights. Where the
// evidence falls short, the tensors count as weights. Averaging moments does the model no harm, but
// leaving weights unaveraged would.
#pragma once

#include <string>
#include <vector>

#include "model/checkpoint.h"

namespace ckavg {

struct OptimizerState {
  std::string key;              ///< The key that --drop-optimizer leaves out.
  std::vector<size_t> entries;  ///< All entries under the key, except any copy of the weights.
};

/// Finds the optimizers that the format has not marked as such itself. No result contains one of
/// `model_keys`.
std::vector<OptimizerState> find_optimizer_states(const Checkpoint& checkpoint,
                                                  const std::vector<std::string>& model_keys);

}  // namespace ckavg
