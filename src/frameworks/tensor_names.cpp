#include "frameworks/tensor_names.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace ckavg {

bool is_serialised_state(const Entry& entry) {
  return entry.name.ends_with("_extra_state") && entry.tensor() != nullptr &&
         entry.tensor()->dtype() == DType::uint8;
}

bool is_master_weight(const Entry& entry) {
  if (entry.role != Role::optimizer) return false;
  const std::string& name = entry.name;
  // DeepSpeed's, Transformer Engine's, and then Megatron's.
  return contains(name, ".fp32_groups") || name.ends_with(".master_param") ||
         contains(name, ".fp32_from_fp16_params.") ||
         contains(name, "optimizer.state.fp32_param.") ||
         contains(name, "optimizer.state.param.") ||
         (name.ends_with(".param") &&
          (contains(name, "optimizer.distributed.") || contains(name, "distrib_optim.")));
}

bool is_random_state(std::string_view name) {
  return contains(name, "seed_generator") || contains(name, "_state_var") ||
         contains(name, "StateVar") || contains(name, "rng_state");
}

bool is_generator_state(std::string_view name, const Tensor& tensor) {
  constexpr uint64_t kMersenneTwisterBytes = 5056;
  return family_of(tensor.dtype()) == Family::integer &&
         (is_random_state(name) ||
          (tensor.dtype() == DType::uint8 && tensor.shape() == Shape{kMersenneTwisterBytes}));
}

bool is_variance(std::string_view name) {
  return name.ends_with("running_var") || name.ends_with("moving_variance");
}

bool is_lora_factor(std::string_view name) {
  return contains(name, "lora_A") || contains(name, "lora_embedding_A") ||
         contains(name, "lora_down") || contains(name, "lora.down") ||
         contains(name, "lora_linear_layer.down") || name.ends_with(".lora_a");
}

bool is_adapter_factor(std::string_view name) {
  constexpr auto kMarks = std::to_array<std::string_view>(
      {".lora_B", ".lora_E", ".lora_embedding_B", ".lora_up", ".lora.up", ".lora_linear_layer.up",
       ".lora_mid", ".hada_", ".lokr_", ".oft_"});
  return is_lora_factor(name) || name.ends_with(".lora_b") ||
         std::ranges::any_of(kMarks, [&](std::string_view mark) { return contains(name, mark); });
}

bool is_trained_tokens(std::string_view name) { return contains(name, "trainable_tokens_delta"); }

bool is_dora_magnitude(std::string_view name) {
  return contains(name, "lora_magnitude_vector") || name.ends_with(".dora_scale");
}

bool is_lora_scale(std::string_view name) {
  return name.starts_with("lora_") && name.ends_with(".alpha");
}

bool is_recomputed(const Entry& attribute, const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.entries, [&](const Entry& entry) {
    return entry.name.starts_with(attribute.name) &&
           is_one_of(std::string_view(entry.name).substr(attribute.name.size()), {"_g", "_orig"});
  });
}

}  // namespace ckavg
