#include "frameworks/facts.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/naming.h"
#include "io/input_file.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// Where frameworks store these. The first that is there counts.
constexpr auto kStepPaths = std::to_array<std::string_view>({
    "optimizer_history/-1/num_updates",  // fairseq, translate
    "global_step",                       // Trainer, Lightning, TensorFlow
    "batch_idx_train",                   // icefall
    "optim/training_step",               // OpenNMT-py
    "step",
    "steps",
    "iteration",
    "iter",
    "iter_num",
    "num_updates",
});
constexpr auto kEpochPaths = std::to_array<std::string_view>(
    {"extra_state/train_iterator/epoch", "extra_state/epoch", "epoch", "cur_epoch"});

constexpr auto kMetricPaths = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"tune_loss", "extra_state/tune_eval/loss"},  // translate
    {"tune_perplexity", "extra_state/tune_eval/perplexity"},
    {"val_loss", "val_loss"},
    {"valid_loss", "valid_loss"},
    {"loss", "loss"},
    {"val_acc", "val_acc"},
    {"accuracy", "accuracy"},
});

std::optional<int64_t> first_integer(const Json& state, std::span<const std::string_view> paths) {
  for (const std::string_view path : paths) {
    if (const std::optional<int64_t> value = integer_at(state, path)) return value;
  }
  return std::nullopt;
}

void monitor(Facts& facts, const std::string& metric, std::optional<double> value) {
  facts.monitored = metric;
  if (value) facts.metrics[metric] = *value;
}

// Its "val_loss" is whichever metric the run was told to rank by.
void read_fairseq(const Json& state, Facts& facts) {
  if (!state.contains("extra_state")) return;
  const Json& config =
      state.contains("cfg") ? at_path(state, "cfg/checkpoint") : at_path(state, "args");
  const std::optional<std::string> metric = text_at(config, "best_checkpoint_metric");
  const std::optional<double> value = number_at(state, "extra_state/val_loss");
  if (metric || value) monitor(facts, metric.value_or("loss"), value);
  if (const Json& maximize = at_path(config, "maximize_best_checkpoint_metric");
      maximize.is_boolean()) {
    facts.direction = maximize.get<bool>() ? Direction::maximize : Direction::minimize;
  }
}

void read_timm(const Json& state, Facts& facts) {
  if (!state.contains("arch")) return;
  monitor(facts, text_at(state, "args/eval_metric").value_or("metric"), number_at(state, "metric"));
}

// icefall stores the best loss so far, which is this checkpoint's own only in that epoch.
void read_icefall(const Json& state, Facts& facts) {
  if (!state.contains("batch_idx_train")) return;
  const bool is_best = facts.epoch && integer_at(state, "best_valid_epoch") == facts.epoch;
  monitor(facts, "valid_loss", is_best ? number_at(state, "best_valid_loss") : std::nullopt);
}

// A callback's state is under a key such as "ModelCheckpoint{'monitor': 'acc', 'mode': 'max'...}".
void read_lightning(const Json& state, const std::string& name, Facts& facts) {
  for (const auto& [key, callback] : at_path(state, "callbacks").items()) {
    const std::optional<std::string> metric = text_at(callback, "monitor");
    if (!metric || !callback.contains("best_model_path")) continue;
    monitor(facts, *metric, std::nullopt);
    if (contains(key, "'mode': 'max'")) facts.direction = Direction::maximize;
    if (contains(key, "'mode': 'min'")) facts.direction = Direction::minimize;
    // Not current_score, which in last.ckpt may be that of an older step.
    for (const auto& [file, score] : at_path(callback, "best_k_models").items()) {
      const bool is_own = file.substr(file.find_last_of("/\\") + 1) == name;
      if (is_own && number_at(score, "")) facts.metrics[*metric] = score.get<double>();
    }
  }
}

// The state names its best value, but neither the metric nor its direction.
void infer_trainer_monitor(const Json& state, const Json& history, Facts& facts) {
  facts.monitored = "eval_loss";
  const std::optional<double> best = number_at(state, "best_metric");
  if (!best) return;
  std::map<std::string, std::vector<double>> series;
  for (const Json& event : history) {
    for (const auto& [name, value] : event.items()) {
      if (name.starts_with("eval_") && value.is_number()) {
        series[name].push_back(value.get<double>());
      }
    }
  }
  for (const auto& [name, values] : series) {
    if (std::ranges::count(values, *best) == 0) continue;
    const auto [least, most] = std::ranges::minmax(values);
    facts.monitored = name;
    if (least != most && *best == most) facts.direction = Direction::maximize;
    if (least != most && *best == least) facts.direction = Direction::minimize;
    return;
  }
}

void read_trainer(const Json& state, Facts& facts) {
  const Json& history = at_path(state, "log_history");
  if (!history.is_array()) return;
  facts.epoch.reset();  // It is a fraction.
  for (const Json& event : history) {
    if (!event.is_object() || integer_at(event, "step") != facts.step) continue;
    for (const auto& [name, value] : event.items()) {
      const bool is_timing = name.ends_with("_runtime") || name.ends_with("_per_second");
      if (!value.is_number() || is_timing) continue;
      if (name.starts_with("eval_")) facts.metrics[name] = value.get<double>();
      if (name == "loss") facts.metrics["train_loss"] = value.get<double>();
    }
  }
  infer_trainer_monitor(state, history, facts);
}

using EpochMetrics = std::map<int64_t, std::map<std::string, double>>;

// reporter.stats[epoch]["valid"]["acc"], in the file that ESPnet 2 resumes from.
EpochMetrics read_espnet_reporter(const fs::path& file) {
  const Metadata metadata = read_metadata(file);
  EpochMetrics metrics;
  for (const auto& [epoch, phases] : at_path(*metadata.state, "reporter/stats").items()) {
    for (const auto& [phase, values] : phases.items()) {
      for (const auto& [name, value] : values.items()) {
        const std::optional<int64_t> number = parse_integer(epoch);
        if (number && number_at(value, "")) {
          metrics[*number][phase + '.' + name] = value.get<double>();
        }
      }
    }
  }
  return metrics;
}

// [{"epoch": 1, "validation/main/acc": 0.9}], which ESPnet 1 calls "log".
EpochMetrics read_espnet_log(const fs::path& file) {
  constexpr std::string_view kPrefix = "validation/main/";
  EpochMetrics metrics;
  for (const Json& event : parse_json(read_small_file(file))) {
    const std::optional<int64_t> epoch = integer_at(event, "epoch");
    for (const auto& [name, value] : event.items()) {
      if (!epoch || !name.starts_with(kPrefix) || !value.is_number()) continue;
      metrics[*epoch]["valid." + name.substr(kPrefix.size())] = value.get<double>();
    }
  }
  return metrics;
}

}  // namespace

Facts read_facts(const fs::path& path, const Metadata& metadata) {
  Facts facts{.is_average = !metadata.provenance.empty()};
  if (!metadata.state || !metadata.state->is_object()) return facts;
  const Json& state = *metadata.state;
  facts.step = first_integer(state, kStepPaths);
  facts.epoch = first_integer(state, kEpochPaths);
  for (const auto& [name, place] : kMetricPaths) {
    if (const auto value = number_at(state, place)) facts.metrics[std::string(name)] = *value;
  }
  if (facts.metrics.contains("tune_loss")) facts.monitored = "tune_loss";
  for (const auto read : {read_fairseq, read_timm, read_icefall, read_trainer}) read(state, facts);
  read_lightning(state, base_name(path), facts);
  return facts;
}

std::optional<int64_t> step_of(const fs::path& path, const Metadata& metadata) {
  if (const std::optional<int64_t> stored = read_facts(path, metadata).step) return stored;
  // On its own, the number in "model_v2.pt" is no step.
  static const Pattern counts("step|iter|epoch|update|checkpoint|ckpt");
  const Name name = parse_name(base_name(path));
  if (name.kind == Name::Kind::guessed && !counts.occurs_in(lowercase(name.series))) {
    return std::nullopt;
  }
  return name.step ? name.step : name.epoch;
}

EpochMetrics read_epoch_metrics(const fs::path& run) {
  try {
    if (is_file(run / "checkpoint.pth")) return read_espnet_reporter(run / "checkpoint.pth");
    if (is_file(run / "log")) return read_espnet_log(run / "log");
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io) throw;
    return {};  // These names are common, so one that does not parse is some other tool's.
  }
  return {};
}

std::optional<Direction> direction_by_name(std::string_view metric) {
  static const Pattern lower(
      "(?:^|[^a-z])(?:loss|ppl|perplexity|wer|cer|ter|uer|eer|err|error|nll|mse|mae|rmse|fid|bpb|"
      "bpc)"
      "(?![a-z])");
  static const Pattern higher(
      "(?:^|[^a-z])(?:acc|accuracy|(?:sacre)?bleu|chrf|rouge[a-z]*|f1|top|auc|auroc|map|precision|"
      "recall|m?iou|dice|comet|meteor|reward|psnr|ssim|pearson|spearmanr?|correlation|exact_match)"
      "(?![a-z])");
  const std::string name = lowercase(metric);
  if (lower.occurs_in(name) == higher.occurs_in(name)) return std::nullopt;
  return lower.occurs_in(name) ? Direction::minimize : Direction::maximize;
}

}  // namespace ckavg
