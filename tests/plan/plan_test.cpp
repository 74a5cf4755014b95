#include "plan/plan.h"

#include <random>

#include "small_checkpoints.h"
#include "testing.h"

namespace ckavg {
namespace {

using Texts = std::vector<std::string>;

// Each name is a tensor that differs between two inputs, unless it contains "frozen". It holds
// integers if it contains "index" or "qweight", and nothing if it contains "empty".
struct PlanCase {
  std::string title;
  Texts names;
  std::string state = "{}";
  AverageOptions options;
  AveragedSets sets = AveragedSets::all;
  Texts averaged;
  Texts warnings;
  std::string refusal;
};

constexpr const char* kTimm = R"({"state_dict_ema": null})";

std::vector<PlanCase> plan_cases() {
  return {
      {.title = "OtherWeights",
       .names = {"model.w", "teacher.w"},
       .averaged = {"model.w", "teacher.w"}},
      {.title = "OtherWeightsUnderFairseqsFlags",
       .names = {"model.w", "teacher.w"},
       .sets = AveragedSets::model,
       .averaged = {"model.w"},
       .warnings = {"weights-not-averaged"}},
      {.title = "NoUsualKey",
       .names = {"actor.w", "critic.w"},
       .averaged = {"actor.w", "critic.w"}},
      {.title = "NoUsualKeyForTheWeightsAlone",
       .names = {"actor.w", "critic.w"},
       .sets = AveragedSets::weights_alone,
       .refusal = "--key actor, --key critic"},
      {.title = "OtherWeightsThatAllInputsShare",
       .names = {"model.w", "frozen.w"},
       .averaged = {"model.w"}},
      {.title = "ALooseTensor",
       .names = {"model.w", "centres"},
       .averaged = {"model.w", "centres"}},
      {.title = "Bookkeeping",
       .names = {"model.w", "lr_scheduler.lrs", "train_losses", "extra_state.metrics.x"},
       .averaged = {"model.w"}},
      {.title = "WhatTheUserLeftOut",
       .names = {"model.w", "teacher.w"},
       .options = {.keys = {"teacher"}},
       .averaged = {"teacher.w"}},
      {.title = "MostWeightsLeftOutOfTheOutput",
       .names = {"encoder.w", "generator.w"},
       .sets = AveragedSets::weights_alone,
       .averaged = {"generator.w"},
       .warnings = {"weights-not-averaged"}},
      {.title = "TheEmaThatTheLoaderPrefers",
       .names = {"state_dict.w", "state_dict_ema.w"},
       .state = kTimm,
       .averaged = {"state_dict.w", "state_dict_ema.w"}},
      {.title = "TheEmaUnderFairseqsFlags",
       .names = {"state_dict.w", "state_dict_ema.w"},
       .state = kTimm,
       .sets = AveragedSets::model,
       .averaged = {"state_dict.w"},
       .warnings = {"weights-not-averaged"}},
      {.title = "TheEmaLeftOutByAKey",
       .names = {"state_dict.w", "state_dict_ema.w"},
       .state = kTimm,
       .options = {.keys = {"state_dict"}},
       .averaged = {"state_dict.w"},
       .warnings = {"weights-not-averaged"}},
      {.title = "TheEmaInTheWeightsAlone",
       .names = {"state_dict.w", "state_dict_ema.w"},
       .state = kTimm,
       .sets = AveragedSets::weights_alone,
       .averaged = {"state_dict.w"}},
      {.title = "BasicSr",
       .names = {"params.w", "params_ema.w"},
       .state = R"({"params_ema": null})",
       .averaged = {"params.w", "params_ema.w"}},
      {.title = "IcefallsRunningMean",
       .names = {"model.w", "model_avg.w"},
       .state = R"({"batch_idx_train": 1})",
       .averaged = {"model.w"}},
      {.title = "IndexesThatDiffer",
       .names = {"w", "index"},
       .averaged = {"w", "index"},
       .warnings = {"integers-differ"}},
      {.title = "IndexesThatAgree",
       .names = {"w", "frozen_index"},
       .averaged = {"w", "frozen_index"}},
      {.title = "IndexesThatTheUserKeeps",
       .names = {"w", "index"},
       .options = {.integers = Integers::keep},
       .averaged = {"w"}},
      {.title = "Codes", .names = {"w", "qweight"}, .refusal = "GPTQ"},
      {.title = "Placeholders",
       .names = {"empty_weight", "empty_bias", "running_mean"},
       .refusal = "empty placeholders"},
      {.title = "OnePlaceholder",
       .names = {"empty_weight", "a_weight"},
       .averaged = {"empty_weight", "a_weight"},
       .warnings = {"placeholder-data"}},
      {.title = "LoraScalesThatDiffer",
       .names = {"model.lora_fc.alpha"},
       .averaged = {"model.lora_fc.alpha"},
       .warnings = {"lora-scaling"}},
  };
}

CheckpointPtr input_for(const PlanCase& row, float value) {
  auto input = std::make_shared<SmallCheckpoint>(row.state);
  for (const std::string& name : row.names) {
    const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
    input->add(name, std::vector<float>(has("empty") ? 0 : 2, has("frozen") ? 7 : value),
               has("index") || has("qweight") ? DType::int32 : DType::float32);
  }
  return input;
}

Plan plan_mean(std::span<const CheckpointPtr> inputs, const AverageOptions& options = {},
               AveragedSets sets = AveragedSets::all) {
  return make_plan(inputs, 0, resolve(options),
                   std::make_shared<Arithmetic>(Arithmetic::uniform(inputs.size())), sets);
}

class Planning : public testing::TestWithParam<PlanCase> {};

TEST_P(Planning, AccountsForEveryTensor) {
  const PlanCase& expected = GetParam();
  const std::vector inputs = {input_for(expected, 1), input_for(expected, 3)};
  const auto run = [&] { return plan_mean(inputs, expected.options, expected.sets); };
  if (!expected.refusal.empty()) {
    const bool asks_for_key = expected.refusal.starts_with("--key");
    EXPECT_THAT(
        run, fails(asks_for_key ? ErrorKind::selection : ErrorKind::unsupported, expected.refusal));
    return;
  }
  const Plan plan = run();
  Texts averaged;
  for (size_t i = 0; i < plan.values.size(); ++i) {
    if (plan.values[i]) averaged.push_back(expected.names[i]);
  }
  EXPECT_EQ(averaged, expected.averaged);
  EXPECT_EQ(warning_codes(plan.diagnostics), expected.warnings);
}

INSTANTIATE_TEST_SUITE_P(, Planning, testing::ValuesIn(plan_cases()),
                         [](const auto& row) { return row.param.title; });

// One model's weights: an initialisation, scaled, plus noise of its own.
struct Model {
  unsigned seed = 1;
  float noise = 0.01F;
  float scale = 1;
};

CheckpointPtr random_model(Model model, size_t number) {
  std::mt19937 initial(model.seed);
  std::mt19937 own(1000 + number);
  std::normal_distribution<float> first;
  std::normal_distribution<float> second;
  std::vector<float> weights(1024);
  std::vector<float> mask(1024);
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = (model.scale * first(initial)) + (model.noise * second(own));
    mask[i] = i % 3 == 0 ? 0 : 50;
  }
  auto input = std::make_shared<SmallCheckpoint>();
  input->add("weight", weights, DType::float32, {32, 32});
  // These are alike in any model, and must not hide a difference.
  input->add("mask", mask, DType::float32, {32, 32});
  input->add("gain", std::vector<float>(1024, 9));
  return input;
}

TEST(Distances, WarnOfInputsThatDoNotBelong) {
  const std::vector<std::pair<std::vector<Model>, Texts>> rows = {
      {{{}, {}, {}}, {}},
      {{{}, {.noise = 1.5}}, {}},
      {{{.noise = 0.8F}, {.noise = 0.8F}, {.noise = 0.8F}}, {}},
      {{{}, {.seed = 2}}, {"unrelated"}},
      {{{.seed = 2}, {}, {}}, {"unrelated"}},
      {{{}, {}, {.seed = 2}, {.seed = 2}}, {"unrelated"}},
      {{{}, {.scale = 50}}, {"diverged"}},
      {{{}, {}, {.noise = 1}, {}}, {"diverged"}},
  };
  for (size_t row = 0; row < rows.size(); ++row) {
    std::vector<CheckpointPtr> inputs;
    for (const Model model : rows[row].first) inputs.push_back(random_model(model, inputs.size()));
    EXPECT_EQ(warning_codes(plan_mean(inputs).diagnostics), rows[row].second) << "row " << row;
  }
}

TEST(Distances, AreFromTheMeanOfTheOthers) {
  std::vector<CheckpointPtr> inputs;
  for (const float value : {1.F, 3.F, 5.F}) inputs.push_back(input_for({.names = {"w"}}, value));
  EXPECT_THAT(plan_mean(inputs).distances, testing::ElementsAre(0.75, 0, 1.5));
  EXPECT_THAT(plan_mean(std::span(inputs).first(1)).distances, testing::ElementsAre(std::nullopt));
}

}  // namespace
}  // namespace ckavg
