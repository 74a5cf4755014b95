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

// Returns whether `key` names this checkpoint's own score. "best_acc" does not, since it is the
// best value so far.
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

void add_numbers(const Json& table, const std::string& prefix, int depth,
                 std::map<std::string, double>& numbers) {
  constexpr size_t kMostNumbers = 200;
  constexpr size_t kLargestTable = 100;  // A larger mapping is a vocabulary or a log.
  if (!table.is_object() || (!prefix.empty() && table.size() > kLargestTable)) return;
  for (const auto& [key, value] : table.items()) {
    if (numbers.size() == kMostNumbers || value.is_structured()) continue;
    if (const auto number = stored_number(value, "")) numbers.emplace(prefix + key, *number);
  }
  for (const auto& [key, value] : table.items()) {
    if (depth > 0 && value.is_object() && !names_config(key))
      add_numbers(value, prefix + key + '/', depth - 1, numbers);
  }
}

std::string last_key_of(std::string_view path) {
  return lowercase(path.substr(path.rfind('/') + 1).substr(0, 100));
}

}  // namespace

std::map<std::string, double> numbers_in(const Json& state) {
  std::map<std::string, double> numbers;
  add_numbers(state, "", 3, numbers);
  return numbers;
}

void add_unconventional_facts(const Json& state, Facts& facts) {
  static const Pattern steps(
      "((global|total|num|n|train|training|cur|current|completed)_?)*(time)?"
      "(step|iter|iteration|update)s?(_count|_num|_done)?");
  facts.numbers = numbers_in(state);
  for (const auto& [key, value] : facts.numbers) {
    // "total_steps" is as often the length of the whole training, which never changes.
    const std::string name = last_key_of(key);
    if (facts.step || !steps.match(name) || name.starts_with("total") ||
        !(value >= 0 && value < 0x1p53))
      continue;
    if (!facts.counter && !names_best_so_far(key)) facts.counter = static_cast<int64_t>(value);
  }
}

bool names_progress(std::string_view key) {
  static const Pattern progress(
      R"((^|[^a-z])(epoch|(time)?step|iter|iteration|update)s?([^a-z]|$))");
  return progress.occurs_in(last_key_of(key));
}

bool names_progress_or_score(std::string_view key) {
  static const Pattern counts(
      R"((.*_)?(epoch|step|iter|iteration|update)s?|lr|learning_rate|decay)");
  const std::string name = last_key_of(key);
  return counts.match(name) || is_own_metric(name) || name.starts_with("best_");
}

bool names_config(std::string_view key) {
  static const Pattern settings(
      R"((.*[_-])?(configs?|cfg|args|kwargs|hparams|hyper_?parameters|options|opts))");
  return settings.match(last_key_of(key)).has_value();
}

bool describes_model(std::string_view file_name) {
  static const Pattern names(
      R"(config|(^|[^a-z])(args|cfg|h?params|opts?)[^a-z]|tokens|tokenizer|vocab|merges|\.index\.|requirements)");
  return names.occurs_in(last_key_of(file_name));
}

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
      R"((.*[_-])?(checkpoints?|ckpts?|snapshots)|weights|(saved_)?models|saves?)");
  return names.match(lowercase(name)).has_value();
}

bool is_checkpoint_suffix(std::string_view suffix) {
  return is_one_of(suffix, {".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".nemo", ".keras"});
}

bool is_ordinary_file(std::string_view name) {
  const bool is_hidden = name.starts_with('.') && !name.starts_with("../");
  return is_hidden || name.starts_with("events.out.tfevents.");
}

}  // namespace ckavg
