// LoRA adds scale * B A to a weight, where the factor A has `rank` rows and the factor B has `rank`
// columns. PEFT keeps the scales in adapter_config.json. kohya's files have a tensor "alpha" for
// each module instead, and the scale is alpha / rank.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "codec/json.h"
#include "frameworks/module_patterns.h"

namespace ckavg::lora {

constexpr const char* kConfigFile = "adapter_config.json";

/// The names of one module's tensors. Only `a` and `b` are always present in a file.
struct Names {
  std::string module;
  std::string a;
  std::string b;
  std::string middle;  ///< A convolution's Tucker form has a third factor between the two.
  std::string bias;    ///< Is added to the weight's bias, times the scale.
  std::string alpha;
};

/// The names in the module of which `name` is the factor A. Empty for any other tensor.
std::optional<Names> names_beside(const std::string& name);

/// What a config says of one module.
struct ModuleSettings {
  std::string module;  ///< As in the tensors' names.
  uint64_t rank = 0;
  double alpha = 0;  ///< The scale is alpha / rank.
};

/// An adapter_config.json, as far as it gives the modules' scales.
class Config {
 public:
  /// Joining adapters' factors needs an update that is just their product, which DoRA's is not.
  /// Merging needs only that the update is a fixed change to the original base.
  enum class Purpose : uint8_t { joining, merging };

  /// Throws for an adapter that does not suit the purpose.
  explicit Config(const std::filesystem::path& file, Purpose purpose = Purpose::joining);

  /// Throws if the config gives the module another rank than its factors have.
  [[nodiscard]] double scale_of(const std::string& module, uint64_t rank) const;

  /// The text of this config, changed to describe exactly these modules. If a module is listed
  /// twice, as when a folder holds two copies of the adapter, its first settings count.
  [[nodiscard]] std::string describing(std::vector<ModuleSettings> modules) const;

 private:
  // The value for most modules, and the other values for the modules that a pattern names.
  struct Setting {
    double usual = 0;
    ModulePatterns patterns{{}};
    std::vector<double> exceptions;  // One for each pattern.

    [[nodiscard]] double of(const std::string& module) const;
  };

  std::filesystem::path file_;
  std::shared_ptr<const OrderedJson> fields_;  // In the file's order, with the patterns emptied.
  Setting rank_;
  Setting alpha_;
  bool is_rank_stabilised_ = false;
};

/// The tokens whose rows of the embedding an adapter trains, as JSON text. The adapter stores those
/// rows in this order. Empty if the config is absent or lists no tokens.
std::string trained_tokens(const std::filesystem::path& config_file);

}  // namespace ckavg::lora
