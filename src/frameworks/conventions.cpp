#include "frameworks/conventions.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "base/pattern.h"
#include "base/text.h"
#include "frameworks/metric_names.h"
#include "store/files.h"

namespace ckavg {
namespace {

std::optional<int64_t> first_count(const Json& state,
                                   std::initializer_list<std::string_view> paths) {
  for (const std::string_view path : paths) {
    const std::optional<std::string> text = text_at(state, path);
    const std::optional<int64_t> value = text ? parse_integer(*text) : integer_at(state, path);
    if (value >= 0) return value;  // -1 stands for "not in training".
  }
  return std::nullopt;
}

// "best_acc" is the record so far, which is seldom this checkpoint's own.
bool is_own_metric(const std::string& key) {
  static const Pattern other(
      "(^|[^a-z])(best|min|max|lowest|highest|scale|weight|coef|factor|threshold|lambda|k|p)([^a-z]"
      "|$)");
  return key.size() < 100 && !contains(key, ".") && direction_by_name(key) &&
         !other.occurs_in(lowercase(key));
}

void add_metrics(const Json& table, const std::string& prefix, Facts& facts) {
  if (!table.is_object()) return;
  for (const auto& [name, value] : table.items()) {
    if (is_one_of(name, {"epoch", "step", "global_step"})) continue;
    if (const auto number = stored_number(value, "")) facts.metrics.emplace(prefix + name, *number);
    if (prefix.empty()) add_metrics(value, name + '_', facts);  // As in {"val": {"acc": 0.9}}.
  }
}

}  // namespace

Facts conventional_facts(const Json& state) {
  Facts facts;
  facts.step = first_count(state, {"global_step", "global_steps", "step", "steps", "iteration",
                                   "iter", "iter_num", "num_updates", "meta/iter"});
  facts.epoch = first_count(state, {"epoch", "cur_epoch", "current_epoch", "meta/epoch"});
  for (const auto& [key, value] : state.items()) {
    if (value.is_null() || value.is_structured() || !is_own_metric(key)) continue;
    if (const auto number = stored_number(value, "")) facts.metrics[key] = *number;
  }
  add_metrics(at_path(state, "metrics"), "", facts);
  add_metrics(at_path(state, "val_metrics"), "val_", facts);
  add_metrics(at_path(state, "eval_metrics"), "eval_", facts);
  facts.settings = settings_at(state, {"seed", "args/seed", "args/lr", "config/seed", "config/lr"});
  return facts;
}

std::optional<double> stored_number(const Json& state, std::string_view path) {
  const std::optional<std::string> text = text_at(state, path);
  const std::optional<double> number = text ? parse_number(*text) : number_at(state, path);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::string settings_at(const Json& state, std::initializer_list<std::string_view> paths) {
  std::string settings;
  for (const std::string_view path : paths) {
    const Json& value = at_path(state, path);
    if (!value.is_null()) settings += std::string(path) + '=' + to_text(value) + ' ';
  }
  return settings;
}

std::optional<int64_t> tracked_iteration(const std::filesystem::path& run) {
  const std::filesystem::path file = run / "latest_checkpointed_iteration.txt";
  if (!is_file(file)) return std::nullopt;
  return parse_integer(trimmed(without_byte_order_mark(read_small_file(file))));
}

bool is_data_suffix(std::string_view suffix) { return is_one_of(suffix, {".npz", ".h5", ".hdf5"}); }

bool is_checkpoints_folder(std::string_view name) {
  static const Pattern names(
      R"(checkpoints?|ckpts?|weights|models|save|lightning_logs|version_\d+)");
  return names.match(lowercase(name)).has_value();
}

bool is_checkpoint_suffix(std::string_view suffix) {
  return is_one_of(suffix, {".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".nemo", ".keras"});
}

bool is_ordinary_file(std::string_view name) {
  return name.starts_with('.') || name.starts_with("events.out.tfevents.");
}

}  // namespace ckavg
