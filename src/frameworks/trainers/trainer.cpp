// transformers' Trainer saves a model folder, checkpoint-500, in place. It writes the weights
// first, then training_args.bin and the optimizer, and trainer_state.json last. The run's own
// folder gets the final model.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/conventions.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

constexpr const char* kState = "trainer_state.json";
constexpr const char* kArguments = "training_args.bin";

bool is_trainer(const Evidence& evidence) {
  return is_one_of(evidence.format, {"model-folder", "trainer-folder"}) &&
         (is_file(evidence.path / kState) || is_file(evidence.path / kArguments));
}

std::string missing_trainer_part(const fs::path& checkpoint) {
  const bool is_step = base_name(checkpoint).starts_with("checkpoint-");
  return is_step && !is_file(checkpoint / kState) ? kState : "";
}

// Reads training_args.bin. The arguments only refine the facts, so a file that cannot be parsed is
// not an error.
Json read_arguments(const fs::path& checkpoint) {
  if (!is_file(checkpoint / kArguments)) return {};
  try {
    return *read_metadata(checkpoint / kArguments).state;
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    return {};
  }
}

bool is_timing(std::string_view name) {
  return name.ends_with("_runtime") || name.ends_with("_per_second") || name.ends_with("_time");
}

void read_trainer_log(const Json& log, Facts& facts) {
  constexpr size_t kStepsKept = 256;  // Enough to overlap with the log of the checkpoint before.
  for (const Json& event : log) {
    const std::optional<int64_t> at = integer_at(event, "step");
    if (!at) continue;
    if (const Json& loss = at_path(event, event.contains("loss") ? "loss" : "eval_loss");
        loss.is_number() && !facts.history.contains(*at)) {
      facts.history[*at] = checksum(Crc::crc32c, loss.dump());
      if (facts.history.size() > kStepsKept) facts.history.erase(facts.history.begin());
    }
    if (at != facts.step) continue;
    for (const auto& [name, value] : event.items()) {
      if (!value.is_number() || is_timing(name)) continue;
      if (name.starts_with("eval_")) facts.metrics[name] = value.get<double>();
      if (name == "loss") facts.metrics["train_loss"] = value.get<double>();
    }
  }
}

// Infers the monitored metric and its direction. trainer_state.json has the best value and the best
// checkpoint, but not the metric's name. Any metric that had that value at that checkpoint's step
// is a candidate.
void infer_monitor(const Json& state, double best, Facts& facts) {
  const std::string folder = text_at(state, "best_model_checkpoint").value_or("");
  const std::optional<int64_t> best_step = parse_integer(folder.substr(folder.rfind('-') + 1));
  std::map<std::string, std::vector<double>> values;
  for (const Json& event : at_path(state, "log_history")) {
    for (const auto& [name, value] : event.items()) {
      if (!name.starts_with("eval_") || !value.is_number()) continue;
      values[name].push_back(value.get<double>());
      if (value == best && (!best_step || integer_at(event, "step") == best_step)) {
        facts.monitored.insert(name);
      }
    }
  }
  for (const std::string& name : facts.monitored) {
    const auto [least, most] = std::ranges::minmax(values[name]);
    if (least != most && best == most) facts.directions[name] = Direction::maximize;
    if (least != most && best == least) facts.directions[name] = Direction::minimize;
  }
}

void read_trainer(const Evidence& evidence, Facts& facts) {
  if (!is_file(evidence.path / kState)) return;
  const Json state = read_json_object(evidence.path / kState);
  const Json arguments = read_arguments(evidence.path);
  facts.step = integer_at(state, "global_step");
  facts.settings = settings_at(state, {"max_steps", "train_batch_size"}) +
                   settings_at(arguments, {"seed", "learning_rate"});
  read_trainer_log(at_path(state, "log_history"), facts);

  if (const std::optional<std::string> named = text_at(arguments, "metric_for_best_model")) {
    const std::string name = named->starts_with("eval_") ? *named : "eval_" + *named;
    facts.monitored = {name};
    if (const Json& greater = at_path(arguments, "greater_is_better"); greater.is_boolean()) {
      facts.directions[name] = greater.get<bool>() ? Direction::maximize : Direction::minimize;
    }
  } else if (const std::optional<double> best = number_at(state, "best_metric")) {
    infer_monitor(state, *best, facts);
  } else {
    facts.monitored = {"eval_loss"};
  }
}

std::optional<int64_t> trainer_row(const LogColumn& column, const Name& /*name*/,
                                   const Facts& facts) {
  return column.is_event_file ? facts.step : std::nullopt;
}

}  // namespace

extern const Profile kTrainer = {
    .name = "trainer",
    .recognises = is_trainer,
    .read = read_trainer,
    .names = {{numbered, R"(checkpoint-(\d+))", {step}},
              {ordinary, R"(.*\.(safetensors|bin|json|txt|md|model))", {}}},
    .missing_part = missing_trainer_part,
    .row_in_log = trainer_row};

}  // namespace ckavg
