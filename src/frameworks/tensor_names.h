// Recognises, by name, tensors that are not ordinary weights. A state dict may be saved with no
// sign of its framework, so these tests apply to every checkpoint.
#pragma once

#include <string_view>

#include "model/checkpoint.h"

namespace ckavg {

/// fairseq registers such a buffer only to track the device, and never initialises it.
inline bool is_uninitialised(std::string_view name) { return name.ends_with("_float_tensor"); }

/// Transformer Engine pickles its state into a tensor of bytes.
bool is_serialised_state(const Entry& entry);

/// Whether the entry is a master weight. With mixed precision an optimizer keeps float32 copies of
/// the weights, and each step overwrites the model with those copies.
bool is_master_weight(const Entry& entry);

/// Keras and TensorFlow keep the state of a dropout layer's generator among the model's variables.
bool is_random_state(std::string_view name);

/// Whether a tensor of integers holds a random generator's state, by its name or by having the size
/// of PyTorch's.
bool is_generator_state(std::string_view name, const Tensor& tensor);

/// Whether the tensor is a batch norm's running variance, whose square root is used as a divisor.
bool is_variance(std::string_view name);

/// Whether the tensor is A, the first of a pair of LoRA's factors.
bool is_lora_factor(std::string_view name);

/// Whether an adapter multiplies the tensor by another of the adapter's tensors, as LoRA, AdaLoRA,
/// LoHa, LoKr and OFT do. Averaging such factors does not average the adapters' updates.
bool is_adapter_factor(std::string_view name);

/// Whether the tensor holds the rows of the embedding that an adapter trains for a few tokens.
bool is_trained_tokens(std::string_view name);

bool is_dora_magnitude(std::string_view name);

/// kohya's files store each layer's LoRA scale as a tensor.
bool is_lora_scale(std::string_view name);

/// Whether a module computes this plain attribute anew at each call, as weight_norm and pruning do
/// from "weight_g" or "weight_orig".
bool is_recomputed(const Entry& attribute, const Checkpoint& checkpoint);

}  // namespace ckavg
