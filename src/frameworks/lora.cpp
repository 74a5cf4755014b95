#include "frameworks/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"

namespace ckavg::lora {
namespace {

constexpr auto kSpellings = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{".lora_A", ".lora_B"},
     {".lora_embedding_A", ".lora_embedding_B"},
     {".lora_down", ".lora_up"},
     {".lora.down", ".lora.up"}});

// What each of these settings turns LoRA into.
constexpr auto kOtherMethods = std::to_array<std::pair<const char*, std::string_view>>(
    {{"use_dora", "DoRA"},
     {"use_qalora", "QA-LoRA"},
     {"use_bdlora", "BD-LoRA"},
     {"kasa_config", "KaSA"},
     {"arrow_config", "Arrow"},
     {"monteclora_config", "MonteCLoRA"},
     {"target_parameters", "LoRA on target_parameters"}});

// The names in the file have this in front of those that the config's patterns are matched with.
std::string without_wrapper(const std::string& module) {
  constexpr std::string_view kWrapper = "base_model.model.";
  const size_t at = module.find(kWrapper);
  return at == std::string::npos ? module : module.substr(at + kWrapper.size());
}

void check_method(const Json& config, const std::filesystem::path& file) {
  const auto refuse = [&](std::string_view method) {
    fail(ErrorKind::unsupported,
         "{} is of {}, for which --lora exact has no form. Merge each adapter into its base, and "
         "average those",
         quote(file.native()), method);
  };
  for (const auto& [key, method] : kOtherMethods) {
    const Json& value = at_path(config, key);
    if (!value.empty() && value != false) refuse(method);
  }
  if (const std::string type = text_at(config, "peft_type").value_or("LORA"); type != "LORA")
    refuse(quote(type));
  // PiSSA and the like take the first factors out of the base, and do so again by rank on loading.
  const std::string start = lowercase(text_at(config, "init_lora_weights").value_or("gaussian"));
  if (!is_one_of(start, {"gaussian", "eva", "orthogonal"}))
    refuse("LoRA that was initialised by " + quote(start));
}

}  // namespace

std::optional<Names> names_beside(const std::string& name) {
  for (const auto& [a, b] : kSpellings) {
    const size_t at = name.rfind(a);
    if (at == std::string::npos) continue;
    const std::string module = name.substr(0, at);
    const std::string rest = name.substr(at + a.size());
    if (!rest.empty() && !(rest.starts_with('.') && rest.ends_with(".weight"))) continue;
    const std::string other = module + std::string(b) + rest;
    const std::string bias = other.substr(0, other.rfind(".weight")) + ".bias";
    return Names{module, name, other, bias, module + ".alpha"};
  }
  return std::nullopt;
}

Config::Config(const std::filesystem::path& file) : file_(file) {
  const Json config = read_json_object(file);
  check_method(config, file);
  is_rank_stabilised_ = at_path(config, "use_rslora") == true;
  // The order of the patterns matters, so it is parsed again in a way that keeps it.
  fields_ = std::make_shared<const OrderedJson>(
      OrderedJson::parse(without_byte_order_mark(read_small_file(file)), nullptr, false));
  rank_ = read_setting("r", "rank_pattern");
  alpha_ = read_setting("lora_alpha", "alpha_pattern");
}

Config::Setting Config::read_setting(const char* usual, const char* exceptions) const {
  const auto number = [&](const OrderedJson& value, const char* key) {
    if (value.is_number()) return value.get<double>();
    fail(ErrorKind::corrupt, "{} has no number for {}", quote(file_.native()), key);
  };
  const auto field = [&](const char* key) {
    return fields_->contains(key) ? fields_->at(key) : OrderedJson();
  };
  Setting setting{.usual = number(field(usual), usual)};
  const OrderedJson patterns = field(exceptions);
  for (const auto& [key, value] : patterns.items()) {
    // A key is to match all of a module's name, or its end after a dot.
    setting.exceptions.emplace_back(Pattern("(?:.*\\.)?(?:" + key + ')'),
                                    number(value, exceptions));
  }
  return setting;
}

double Config::Setting::of(const std::string& module) const {
  for (const auto& [pattern, value] : exceptions) {
    if (pattern.match(module)) return value;
  }
  return usual;
}

double Config::scale_of(const std::string& module, uint64_t rank) const {
  const std::string name = without_wrapper(module);
  const auto stored = static_cast<double>(rank);
  if (rank_.of(name) != stored) {
    fail(ErrorKind::mismatch, "{} gives {} the rank {}, but its factors have {}",
         quote(file_.native()), quote(name), rank_.of(name), rank);
  }
  return alpha_.of(name) / (is_rank_stabilised_ ? std::sqrt(stored) : stored);
}

std::string Config::with_ranks(const std::map<std::string, uint64_t>& ranks) const {
  std::vector<std::pair<std::string, uint64_t>> listed;
  for (const auto& [module, rank] : ranks) listed.emplace_back(without_wrapper(module), rank);
  // A name also matches any that ends in it, so the longer ones must come first.
  std::ranges::stable_sort(listed, std::greater(),
                           [](const auto& item) { return item.first.size(); });
  const auto [least, most] =
      std::ranges::minmax(listed, {}, &std::pair<std::string, uint64_t>::second);
  OrderedJson patterns = OrderedJson::object();
  for (const auto& [name, rank] : listed) {
    if (least.second != most.second) patterns[name] = rank;
  }
  OrderedJson config = *fields_;
  config["r"] = config["lora_alpha"] = most.second;
  config["rank_pattern"] = config["alpha_pattern"] = patterns;
  config["use_rslora"] = false;
  return to_text(config, 2) + '\n';
}

}  // namespace ckavg::lora
