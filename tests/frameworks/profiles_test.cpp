#include "frameworks/metric_names.h"
#include "frameworks/profile.h"
#include "select/names.h"
#include "small_checkpoints.h"
#include "testing.h"

namespace ckavg {
namespace {

struct ProfileCase {
  std::string title;
  std::string path = "run/file";
  std::string state;
  std::string framework;
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::map<std::string, double> metrics;
  std::set<std::string> monitored;
  std::map<std::string, Direction> directions;
};

constexpr const char* kTwoCallbacks =
    R"({"pytorch-lightning_version": "2.6", "global_step": 8, "callbacks": {
    "ModelCheckpoint{'monitor': 'loss', 'mode': 'min'}":
        {"monitor": "loss", "best_model_path": "", "best_k_models": {"/old/by_loss/a.ckpt": 0.25}},
    "ModelCheckpoint{'monitor': 'acc', 'mode': 'max'}":
        {"monitor": "acc", "best_model_path": "", "best_k_models": {"C:\\old\\by_acc\\a.ckpt": 0.75}}}})";

std::vector<ProfileCase> profile_cases() {
  using enum Direction;
  return {
      {.title = "FairseqAtAnEpochsEnd",
       .state = R"({"optimizer_history": [{"num_updates": 1}, {"num_updates": 30}],
                    "cfg": {"checkpoint": {"best_checkpoint_metric": "bleu", "maximize_best_checkpoint_metric": true}},
                    "extra_state": {"val_loss": 27.5,
                                    "train_iterator": {"version": 2, "epoch": 4, "iterations_in_epoch": 0}}})",
       .framework = "fairseq",
       .step = 30,
       .epoch = 3,
       .metrics = {{"bleu", 27.5}},
       .monitored = {"bleu"},
       .directions = {{"bleu", maximize}}},
      {.title = "FairseqWithinAnEpoch",
       .state = R"({"optimizer_history": [{"num_updates": 35}],
                    "extra_state": {"train_iterator": {"version": 2, "epoch": 4, "iterations_in_epoch": 5}}})",
       .framework = "fairseq",
       .step = 35,
       .epoch = 4},
      {.title = "EmaPytorchByItsName",
       .path = "snapshots/1.4100.pt",
       .state = R"({"initted": 1, "step": 4096})",
       .framework = "ema-pytorch",
       .step = 4100},
      {.title = "FunAsrWithinAnEpoch",
       .state =
           R"({"saved_ckpts": {}, "best_step_or_epoch": "", "epoch": 2, "step": 5, "step_in_epoch": 5,
                    "batch_total": 205, "val_acc_step_or_epoch": {"model.pt.ep2": 0.25, "model.pt.ep2.5": 0.5}})",
       .framework = "funasr",
       .step = 205,
       .epoch = 2,
       .metrics = {{"val_acc", 0.5}},
       .monitored = {"val_acc"}},
      {.title = "Translate",
       .state = R"({"optimizer_history": [{"num_updates": 20}],
                    "extra_state": {"epoch": 2, "tune_eval": {"loss": 3, "perplexity": "8.00"}}})",
       .framework = "translate",
       .step = 20,
       .epoch = 2,
       .metrics = {{"tune_loss", 3}, {"tune_perplexity", 8}},
       .monitored = {"tune_loss"}},
      {.title = "LightningInItsCallbacksFolder",
       .path = "by_acc/a.ckpt",
       .state = kTwoCallbacks,
       .framework = "lightning",
       .step = 8,
       .metrics = {{"acc", 0.75}, {"loss", 0.25}},
       .monitored = {"acc"},
       .directions = {{"acc", maximize}, {"loss", minimize}}},
      {.title = "LightningInARenamedFolder",
       .path = "moved/a.ckpt",
       .state = kTwoCallbacks,
       .framework = "lightning",
       .step = 8,
       .metrics = {{"acc", 0.75}, {"loss", 0.25}},
       .monitored = {"acc", "loss"},
       .directions = {{"acc", maximize}, {"loss", minimize}}},
      {.title = "Timm",
       .state = R"({"arch": "r", "epoch": 3, "metric": 71, "args": {"eval_metric": "top1"}})",
       .framework = "timm",
       .epoch = 3,
       .metrics = {{"top1", 71}},
       .monitored = {"top1"},
       .directions = {{"top1", maximize}}},
      {.title = "TimmWithNoValidation",
       .state = R"({"arch": "r", "metric": 2, "args": {"eval_metric": "top1", "val_split": ""}})",
       .framework = "timm",
       .metrics = {{"loss", 2}},
       .monitored = {"loss"},
       .directions = {{"loss", minimize}}},
      {.title = "OpenNmt",
       .state = R"({"opt": null, "vocab": null, "optim": {"training_step": 101}})",
       .framework = "opennmt-py",
       .step = 101},
      {.title = "IcefallAfterItsBestEpoch",
       .state =
           R"({"batch_idx_train": 300, "cur_epoch": 3, "best_valid_epoch": 2, "best_valid_loss": 0.5})",
       .framework = "icefall",
       .step = 300,
       .epoch = 3,
       .monitored = {"valid_loss"}},
      {.title = "YoloStripped",
       .state = R"({"best_fitness": null, "epoch": -1, "train_metrics": {"fitness": 0.5}})",
       .framework = "yolo",
       .metrics = {{"fitness", 0.5}},
       .monitored = {"fitness"}},
      {.title = "BasicSr",
       .state = R"({"params": null, "params_ema": null})",
       .framework = "basicsr"},
      {.title = "DeepSpeed",
       .state = R"({"module": null, "ds_version": "0.7", "global_steps": 9})",
       .framework = "deepspeed",
       .step = 9},
      {.title = "ACkptIsNotLightningsByItsName",
       .path = "epoch=1.ckpt",
       .state = R"({"state_dict": null, "epoch": 1})",
       .epoch = 1},
      {.title = "AnArchAloneIsNotTimm",
       .state = R"({"arch": "r", "best_acc1": 70, "epoch": 2})",
       .epoch = 2},
      {.title = "StoredMetrics",
       .state =
           R"({"step": "7", "val_acc": 0.5, "loss_scale": 128, "metrics": {"zeta": 2, "val": {"f1": 0.25}}})",
       .step = 7,
       .metrics = {{"val_acc", 0.5}, {"zeta", 2}, {"val_f1", 0.25}}},
  };
}

class Profiles : public testing::TestWithParam<ProfileCase> {};

TEST_P(Profiles, ReadWhatTheTrainerStored) {
  const ProfileCase& expected = GetParam();
  const Facts facts = read_facts(expected.path, SmallCheckpoint(expected.state).metadata);
  EXPECT_EQ(facts.profile->name, expected.framework);
  EXPECT_EQ(facts.step, expected.step);
  EXPECT_EQ(facts.epoch, expected.epoch);
  EXPECT_EQ(facts.metrics, expected.metrics);
  EXPECT_EQ(facts.monitored, expected.monitored);
  EXPECT_EQ(facts.directions, expected.directions);
}

INSTANTIATE_TEST_SUITE_P(, Profiles, testing::ValuesIn(profile_cases()),
                         [](const auto& row) { return row.param.title; });

TEST(NameRules, HoldOnlyForTheirOwnTrainer) {
  const SmallCheckpoint checkpoint(R"({"batch_idx_train": 1})");
  const Profile icefall = recognise("file", checkpoint.metadata);
  EXPECT_EQ(read_name("bad-model-0.pt", icefall).kind, Name::Kind::ordinary);
  EXPECT_EQ(read_name("bad-model-0.pt", unknown_framework()).kind, Name::Kind::numbered);
}

TEST(MetricNames, GiveADirectionOnlyWhereItIsClear) {
  using enum Direction;
  const std::vector<std::pair<std::string, std::optional<Direction>>> rows = {
      {"val_loss", minimize},
      {"eval/WER", minimize},
      {"bleu4", maximize},
      {"eval_f1", maximize},
      {"top1", maximize},
      {"rougeL", maximize},
      {"neg_log_loss", maximize},
      {"neg_mean_squared_error", maximize},
      {"log_likelihood", maximize},
      {"neg_log_likelihood", minimize},
      {"neg_acc", {}},
      {"loss_reduction", {}},
      {"top1_error", {}},
      {"glossary", {}},
      {"score", {}},
  };
  for (const auto& [name, direction] : rows) EXPECT_EQ(direction_by_name(name), direction) << name;
}

}  // namespace
}  // namespace ckavg
