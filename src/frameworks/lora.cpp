#include "frameworks/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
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
     {".lora.down", ".lora.up"},
     {".lora_linear_layer.down", ".lora_linear_layer.up"}});

// Settings of a config that turn LoRA into another method, each with that method's name.
constexpr auto kOtherMethods = std::to_array<std::pair<const char*, std::string_view>>(
    {{"use_dora", "DoRA"},
     {"use_qalora", "QA-LoRA"},
     {"use_bdlora", "BD-LoRA"},
     {"kasa_config", "KaSA"},
     {"arrow_config", "Arrow"},
     {"monteclora_config", "MonteCLoRA"},
     {"target_parameters", "LoRA on target_parameters"}});

// A config's patterns are matched against a module's name in the base model, which lacks the prefix
// that PEFT's wrapper adds to the tensors' names.
std::string without_wrapper(const std::string& module) {
  constexpr std::string_view kWrapper = "base_model.model.";
  const size_t at = module.find(kWrapper);
  return at == std::string::npos ? module : module.substr(at + kWrapper.size());
}

bool is_set(const Json& config, const char* key) {
  const Json& value = at_path(config, key);
  return !value.empty() && value != false;
}

// Methods whose update is not a fixed change to each weight, or needs more than the factors.
constexpr auto kUnmergeable = std::to_array<std::pair<const char*, std::string_view>>(
    {{"alora_invocation_tokens",
      "Activated LoRA applies only after certain tokens, so no merged model equals it"},
     {"arrow_config", "Arrow chooses among adapters for each token, so no merged model equals it"},
     {"layer_replication", "It repeats the base's layers. Merge it with PEFT's merge_and_unload"},
     {"use_qalora", "QA-LoRA pools its input. Merge it with PEFT's merge_and_unload"},
     {"use_bdlora", "Merge it with PEFT's merge_and_unload"},
     {"kasa_config", "KaSA changes the base. Merge it with PEFT's merge_and_unload"},
     {"monteclora_config", "Merge it with PEFT's merge_and_unload"}});

void check_mergeable(const Json& config, const std::filesystem::path& file) {
  if (const std::string type = text_at(config, "peft_type").value_or("LORA"); type != "LORA") {
    fail(ErrorKind::unsupported,
         "{} has the peft_type {}, and --base merges only LoRA. Merge it with PEFT's "
         "merge_and_unload",
         quote(file.native()), quote(type));
  }
  for (const auto& [key, advice] : kUnmergeable) {
    if (is_set(config, key))
      fail(ErrorKind::unsupported, "{} sets {}, which --base cannot merge. {}",
           quote(file.native()), key, advice);
  }
  const std::string start = text_at(config, "init_lora_weights").value_or("gaussian");
  if (is_one_of(lowercase(start),
                {"gaussian", "eva", "orthogonal", "mica", "nora", "true", "false"}))
    return;
  fail(ErrorKind::unsupported,
       "{} has the init_lora_weights {}. PiSSA and similar methods change the base before "
       "training, so the "
       "update does not fit the original base\n  {}",
       quote(file.native()), quote(start),
       lowercase(start) == "loftq"
           ? "Load it onto the base that LoftQ saved, and merge it with PEFT's merge_and_unload"
           : "Save the adapter again with path_initial_model_for_weight_conversion, which gives a "
             "plain LoRA");
}

void check_method(const Json& config, const std::filesystem::path& file) {
  const auto refuse = [&](std::string_view method) {
    fail(ErrorKind::unsupported,
         "{} is of {}, which --lora exact cannot combine. Merge the adapters into their base with "
         "--base",
         quote(file.native()), method);
  };
  for (const auto& [key, method] : kOtherMethods) {
    if (is_set(config, key)) refuse(method);
  }
  if (const std::string type = text_at(config, "peft_type").value_or("LORA"); type != "LORA")
    refuse(quote(type));
  // PiSSA and similar methods subtract the initial factors from the base, and on loading repeat
  // that with the config's rank.
  const std::string start = lowercase(text_at(config, "init_lora_weights").value_or("gaussian"));
  if (!is_one_of(start, {"gaussian", "eva", "orthogonal"}))
    refuse("LoRA that was initialised by " + quote(start));
}

using KeysByField = std::map<std::string, std::vector<std::string>>;

// Parses a config in the order written, and moves the keys of its patterns to `keys`. Leaving the
// keys in the object would take quadratic time, because OrderedJson searches its keys one by one.
OrderedJson parse_in_order(std::string_view text, KeysByField& keys) {
  std::string field;
  const auto keep = [&](int depth, OrderedJson::parse_event_t event, OrderedJson& parsed) {
    if (event != OrderedJson::parse_event_t::key) return true;
    if (depth == 1) field = parsed.get<std::string>();
    if (depth != 2 || !is_one_of(field, {"rank_pattern", "alpha_pattern"})) return true;
    keys[field].push_back(parsed.get<std::string>());
    return false;
  };
  return OrderedJson::parse(without_byte_order_mark(text), keep, false);
}

// Runs `match`. If a pattern is unusable, rethrows the error as a fault of the config `file`, and
// not of the command line.
template <typename Match>
auto with_patterns_of(const std::filesystem::path& file, const Match& match) {
  try {
    return match();
  } catch (const Error& error) {
    fail(ErrorKind::unsupported, "{} has a pattern that ckavg cannot use: {}", quote(file.native()),
         error.what());
  }
}

OrderedJson whole_if_possible(double number) {
  const bool is_whole = std::abs(number) < 0x1p53 && number == std::trunc(number);
  return is_whole ? OrderedJson(static_cast<int64_t>(number)) : OrderedJson(number);
}

// Returns one pattern key for each module, such that each module's first match is its own key. The
// keys are the plain names if possible. But a dot in a key matches any character, so the key "a.b"
// would also match the module "a_b", and all keys must then be escaped.
std::vector<std::string> keys_for(const std::vector<ModuleSettings>& modules) {
  std::vector<std::string> keys;
  for (const ModuleSettings& settings : modules) keys.push_back(settings.module);
  const auto is_plain = [](const std::string& key) {
    return key.find_first_of(R"(\^$|?*+()[]{})") == std::string::npos;
  };
  bool are_distinct = std::ranges::all_of(keys, is_plain);
  const ModulePatterns patterns(are_distinct ? keys : std::vector<std::string>());
  for (size_t i = 0; are_distinct && i < keys.size(); ++i)
    are_distinct = patterns.find(keys[i]) == i;
  if (!are_distinct) std::ranges::transform(keys, keys.begin(), ModulePatterns::exact_key);
  return keys;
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
    return Names{module, name, other, module + ".lora_mid.weight", bias, module + ".alpha"};
  }
  return std::nullopt;
}

Config::Config(const std::filesystem::path& file, Purpose purpose)
    : Config(file, read_small_file(file), purpose) {}

Config::Config(const std::filesystem::path& file, std::string_view text, Purpose purpose)
    : file_(file) {
  const Json config = in_file(file.native(), [&] { return parse_json(text); });
  (purpose == Purpose::merging ? check_mergeable : check_method)(config, file);
  is_rank_stabilised_ = at_path(config, "use_rslora") == true;
  // The first pattern that matches counts, so the file is parsed again in a way that keeps order.
  KeysByField keys;
  fields_ = std::make_shared<const OrderedJson>(parse_in_order(text, keys));
  if (!fields_->is_object())
    fail(ErrorKind::corrupt, "{} should hold a JSON object", quote(file.native()));

  const auto number = [&](const Json& value, const char* field) {
    if (value.is_number()) return value.get<double>();
    fail(ErrorKind::corrupt, "{} has no number for {}", quote(file.native()), field);
  };
  const auto read_setting = [&](const char* usual, const char* field) {
    Setting setting{
        .usual = number(at_path(config, usual), usual),
        .patterns = with_patterns_of(file, [&] { return ModulePatterns(keys[field]); })};
    for (const std::string& key : keys[field]) {
      setting.exceptions.push_back(number(config.at(field).at(key), field));
    }
    return setting;
  };
  rank_ = read_setting("r", "rank_pattern");
  alpha_ = read_setting("lora_alpha", "alpha_pattern");
}

double Config::Setting::of(const std::string& module) const {
  const std::optional<size_t> pattern = patterns.find(module);
  return pattern ? exceptions[*pattern] : usual;
}

double Config::scale_of(const std::string& module, uint64_t rank) const {
  const std::string name = without_wrapper(module);
  const auto [stated, alpha] =
      with_patterns_of(file_, [&] { return std::pair(rank_.of(name), alpha_.of(name)); });
  if (stated != static_cast<double>(rank)) {
    fail(ErrorKind::mismatch, "{} gives {} the rank {}, but its factors have {}",
         quote(file_.native()), quote(name), stated, rank);
  }
  return alpha / (is_rank_stabilised_ ? std::sqrt(stated) : stated);
}

std::string Config::describing(std::vector<ModuleSettings> modules) const {
  for (ModuleSettings& settings : modules) settings.module = without_wrapper(settings.module);
  // A key also matches any name that ends with the key, so longer names must come first.
  std::ranges::stable_sort(modules, [](const ModuleSettings& a, const ModuleSettings& b) {
    return a.module.size() != b.module.size() ? a.module.size() > b.module.size()
                                              : a.module < b.module;
  });
  const auto repeats = std::ranges::unique(modules, {}, &ModuleSettings::module);
  modules.erase(repeats.begin(), repeats.end());

  const uint64_t largest = std::ranges::max(modules, {}, &ModuleSettings::rank).rank;
  const auto is_usual = [&](const ModuleSettings& settings) {
    return settings.rank == largest && settings.alpha == static_cast<double>(largest);
  };
  OrderedJson::object_t ranks;
  OrderedJson::object_t alphas;
  if (!std::ranges::all_of(modules, is_usual)) {
    for (size_t i = 0; const std::string& key : keys_for(modules)) {
      // Appending directly avoids the search for a repeated key.
      ranks.emplace_back(key, modules[i].rank);
      alphas.emplace_back(key, whole_if_possible(modules[i++].alpha));
    }
  }
  OrderedJson config = *fields_;
  config["lora_alpha"] = largest;
  config["r"] = largest;
  config["alpha_pattern"] = std::move(alphas);
  config["rank_pattern"] = std::move(ranks);
  config["use_rslora"] = false;
  return to_text(config, 2) + '\n';
}

std::string trained_tokens(const std::filesystem::path& config_file) {
  const Json config = read_json_if_sound(config_file);
  // The first field is LoRA's. The second is used by adapters that train only tokens.
  for (const char* field : {"trainable_token_indices", "token_indices"}) {
    if (const Json& tokens = at_path(config, field); !tokens.empty()) return to_text(tokens);
  }
  return {};
}

}  // namespace ckavg::lora
