#include "frameworks/diffusers_lora.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::lora {

std::optional<DiffusersScales> DiffusersScales::of(const std::filesystem::path& file,
                                                   const Json& annotations) {
  const std::optional<std::string> text = text_at(annotations, "lora_adapter_metadata");
  if (!text && file.filename() != kDiffusersFile) return std::nullopt;
  const Json settings = parse_json_if_sound(text.value_or("{}"));
  if (!settings.is_object()) {
    fail(ErrorKind::corrupt, "the lora_adapter_metadata of {} is not a JSON object",
         quote(file.native()));
  }
  std::map<std::string, Json> by_component;
  for (const auto& [key, value] : settings.items()) {
    const size_t dot = key.find('.');
    by_component[dot == std::string::npos ? "" : key.substr(0, dot)][key.substr(dot + 1)] = value;
  }
  DiffusersScales scales;
  for (const auto& [component, config] : by_component)
    scales.configs_.try_emplace(component, file, to_text(config), Config::Purpose::merging);
  return scales;
}

std::optional<double> DiffusersScales::scale_of(const std::string& module, uint64_t rank) const {
  const size_t dot = module.find('.');
  if (const auto own = configs_.find(module.substr(0, dot)); own != configs_.end())
    return own->second.scale_of(module.substr(dot + 1), rank);
  const auto single = configs_.find("");
  return single != configs_.end() ? std::optional(single->second.scale_of(module, rank))
                                  : std::nullopt;
}

}  // namespace ckavg::lora
