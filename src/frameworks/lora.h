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
  std::string bias;    ///< Added to the layer's bias, after multiplying by the scale.
  std::string alpha;
};

/// If `name` is a factor A, returns the names of its module's tensors. Otherwise returns nullopt.
std::optional<Names> names_beside(const std::string& name);

/// What a config says of one module.
struct ModuleSettings {
  std::string module;  ///< As in the tensors' names.
  uint64_t rank = 0;
  double alpha = 0;  ///< The scale is alpha / rank.
};

/// The part of an adapter_config.json that determines the modules' scales.
class Config {
 public:
  /// Joining (concatenating several adapters' factors) needs an update that is just the factors'
  /// product, which DoRA's is not. Merging into a base model needs only an update that is a fixed
  /// change to the original base.
  enum class Purpose : uint8_t { joining, merging };

  /// Throws for an adapter that does not suit the purpose.
  explicit Config(const std::filesystem::path& file, Purpose purpose = Purpose::joining);

  /// For a config that is stored within `file`, and whose JSON is `text`.
  Config(const std::filesystem::path& file, std::string_view text, Purpose purpose);

  /// Returns the module's scale. Throws if the config's rank for the module differs from `rank`,
  /// the rank of its factors.
  [[nodiscard]] double scale_of(const std::string& module, uint64_t rank) const;

  /// Returns the text of this config, changed to describe exactly `modules`. If a module is listed
  /// twice, as when a folder holds two copies of the adapter, its first settings are used.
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

/// Returns, as JSON text, the tokens whose embedding rows an adapter trains. The adapter stores the
/// rows in this order. Returns "" if the config is absent or lists no tokens.
std::string trained_tokens(const std::filesystem::path& config_file);

}  // namespace ckavg::lora
