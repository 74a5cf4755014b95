// LoRA adds scale * B A to a weight, where A has `rank` rows and B has `rank` columns. PEFT keeps
// the scales in adapter_config.json, and kohya's files in a tensor "alpha" for each module.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "base/pattern.h"
#include "codec/json.h"

namespace ckavg::lora {

constexpr const char* kConfigFile = "adapter_config.json";

/// The names of one module's tensors. It need not have the last two.
struct Names {
  std::string module;
  std::string a;
  std::string b;
  std::string bias;
  std::string alpha;
};

/// Empty unless `name` is that of a factor A.
std::optional<Names> names_beside(const std::string& name);

class Config {
 public:
  /// Throws for an adapter whose update is not just the product of its factors, such as DoRA.
  explicit Config(const std::filesystem::path& file);

  /// Throws if the config gives the module another rank.
  [[nodiscard]] double scale_of(const std::string& module, uint64_t rank) const;

  /// The same config, but with these ranks by module, and with every scale 1.
  [[nodiscard]] std::string with_ranks(const std::map<std::string, uint64_t>& ranks) const;

 private:
  // A setting, and the modules that have another value for it. The first that matches counts.
  struct Setting {
    double usual = 0;
    std::vector<std::pair<Pattern, double>> exceptions;

    [[nodiscard]] double of(const std::string& module) const;
  };

  [[nodiscard]] Setting read_setting(const char* usual, const char* exceptions) const;

  std::filesystem::path file_;
  std::shared_ptr<const OrderedJson> fields_;
  Setting rank_;
  Setting alpha_;
  bool is_rank_stabilised_ = false;
};

}  // namespace ckavg::lora
