// diffusers saves the adapters of all of a pipeline's components in one file, with no
// adapter_config.json. Each tensor's name starts with its component, as in "unet.mid_block...". If
// the trainer passed PEFT's configs to `save_lora_weights`, then the file's metadata has them as
// one JSON object, with keys such as "unet.lora_alpha".
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "frameworks/lora.h"

namespace ckavg::lora {

constexpr const char* kDiffusersFile = "pytorch_lora_weights.safetensors";

/// The scales of the modules in a file that diffusers saved.
class DiffusersScales {
 public:
  /// Returns nullopt if diffusers did not save `file`. `annotations` is the file's metadata. Throws
  /// if a component's adapter cannot be merged.
  static std::optional<DiffusersScales> of(const std::filesystem::path& file,
                                           const Json& annotations);

  /// Returns false if the file records no config. diffusers then gives each module a scale of 1,
  /// provided that the modules of a component have one rank.
  [[nodiscard]] bool are_recorded() const { return !configs_.empty(); }

  /// Returns the recorded scale of a module, or nullopt if no config is for the module's component.
  [[nodiscard]] std::optional<double> scale_of(const std::string& module, uint64_t rank) const;

 private:
  // By component. The adapter of a single model has one config, under the empty name.
  std::map<std::string, Config> configs_;
};

}  // namespace ckavg::lora
