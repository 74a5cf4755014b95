#include "select/names.h"

#include "testing.h"

namespace ckavg {
namespace {

using Texts = std::vector<std::string>;

bool is_same_series(const Name& a, const Name& b) {
  return a.words == b.words && a.identity == b.identity && a.scheme == b.scheme;
}

TEST(Names, OfOneSeriesSortAsTrainingWent) {
  const std::vector<Texts> runs = {
      {"net-9.bin", "net-10.bin", "net-100.bin"},
      {"epoch1_step500.pt", "epoch2_step1000.pt", "epoch2_step1500.pt"},
      {"epoch_1_batch_500", "epoch_1_batch_1000", "epoch_2_batch_500"},
      {"ep1-ba900-rank0.pt", "ep1-ba1000-rank0.pt", "ep2-ba2000-rank0.pt"},
      {"epoch_0.5.pt", "epoch_1.0.pt", "epoch_1.5.pt", "epoch_10.pt"},
      {"step_500k.pt", "step_1M.pt", "step_1.5M.pt"},
      {"9epoch.pth", "10epoch.pth"},
      {"900_steps.pt", "1000_steps.pt"},
      {"resnet50_9.pt", "resnet50_10.pt"},
      {"gpt2_lr1e-4_iter9_loss3.1.pt", "gpt2_lr1e-4_iter10_loss2.9.pt"},
      {"weights.09-0.45.ckpt", "weights.10-0.31.ckpt"},
      {"batch32_900.pt", "batch32_1000.pt"},
      {"epoch_9_of_10.pt", "epoch_10_of_10.pt"},
      {"e3b900.pt", "e3b1000.pt", "e10b100.pt"},
      {"modelEpoch9.PT", "modelEpoch10.pt"},
      {"model_2024-12-31_23-50-00.pt", "model_2025-01-01_00-10-00.pt"},
      {"model_20241231_235000.pt", "model_20250101_001000.pt"},
      {"run_2024.12.31_step9.pt", "run_2024.12.31_step10.pt"},
      {"epoch3_900.pt", "epoch3_1000.pt", "epoch4_1100.pt"},
      {"checkpoint_1_900.pt", "checkpoint_1_1000.pt", "checkpoint_2_1100.pt"},
      {"epoch=1.ckpt", "epoch=2-val_loss=0.3.ckpt", "epoch=3_best.ckpt"},
      {"epoch1_lr0.01.pt", "epoch2_lr0.005.pt", "epoch3_lr0.001.pt"},
      {"best-epoch=09-val/loss=0.5.ckpt", "best-epoch=10-val/loss=nan.ckpt"},
  };
  for (const Texts& texts : runs) {
    const std::vector<Name> names = read_names(texts);
    for (size_t i = 1; i < names.size(); ++i) {
      SCOPED_TRACE(texts[i]);
      EXPECT_TRUE(is_same_series(names[i - 1], names[i]));
      EXPECT_LT(names[i - 1].order, names[i].order);
      EXPECT_EQ(names[i].doubt, "");
    }
  }
}

TEST(Names, OfAnotherFoldSeedOrRankAreAnotherSeries) {
  // The first and the last of each are of different series.
  const std::vector<Texts> runs = {
      {"epoch8_fold0.pt", "epoch9_fold1.pt"},
      {"seed1_100.pt", "seed2_200.pt"},
      {"consolidated.00.pth", "consolidated.01.pth"},
      {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"},
      {"step100_model.pt", "step200_ema.pt"},
      {"epoch=1.ckpt", "epoch=2-v1.ckpt"},
      {"model_500_0.pt", "model_1000_0.pt", "model_500_1.pt", "model_1000_1.pt"},
      {"epoch5_0.pt", "epoch5_1.pt"},
      {"step5_0.pt", "step5_1.pt"},
      {"lr0.1_epoch1.pt", "lr0.1_epoch2.pt", "lr0.2_epoch3.pt"},
      {"depth2_epoch1.pt", "depth2_epoch2.pt", "depth4_epoch3.pt"},
  };
  for (const Texts& texts : runs) {
    const std::vector<Name> names = read_names(texts);
    EXPECT_FALSE(is_same_series(names.front(), names.back())) << texts.back();
  }
}

TEST(Names, ThatCouldBeReadTwoWaysAreDoubted) {
  const std::vector<Texts> runs = {
      {"model_1_500.pt", "model_1_1000.pt", "model_2_500.pt"},
      {"epoch1_step100.pt", "epoch2_step200.pt", "epoch3_step150.pt"},
      {"2024-01-05_step200.pt", "2024-01-06_step100.pt"},
      {"model_v1.pt", "model_v2.pt"},
      {"batch32_epoch1.pt", "batch64_epoch1.pt", "batch32_epoch2.pt"},
  };
  for (const Texts& texts : runs) EXPECT_NE(read_names(texts).back().doubt, "") << texts.back();
}

TEST(Names, GiveTheirScores) {
  const std::vector<std::pair<std::string, std::map<std::string, double>>> rows = {
      {"model_epoch12_acc0.93.pth", {{"acc", 0.93}}},
      {"epoch=3-val_loss=-0.25-zeta=1.5.ckpt", {{"val_loss", -0.25}, {"zeta", 1.5}}},
      {"step5_f1_0.8.pt", {{"f1", 0.8}}},
      {"ep3_top1=76.5.pt", {{"top1", 76.5}}},
      {"ep3_mAP50_0.6.pt", {{"mAP50", 0.6}}},
      {"epoch=1-val/loss=1e-03.ckpt", {{"val/loss", 0.001}}},
      {"epoch=1-val_loss_epoch=0.5.ckpt", {{"val_loss_epoch", 0.5}}},
      {"epoch=1-avg_loss=2.5.ckpt", {{"avg_loss", 2.5}}},
      {"fold=2-lr=0.01-epoch=1.ckpt", {}},
  };
  for (const auto& [text, scores] : rows) {
    const Name name = read_names({text}).front();
    EXPECT_EQ(name.metrics, scores) << text;
    EXPECT_EQ(name.kind, Name::Kind::numbered) << text;
  }
  EXPECT_EQ(read_names({"ep1_reward-0.5.pt", "ep2_reward0.5.pt"}).front().metrics.at("reward"),
            -0.5);
  EXPECT_EQ(read_names({"ep1-reward-0.5.pt"}).front().metrics.at("reward"), 0.5);
}

TEST(Names, HaveKinds) {
  using enum Name::Kind;
  const std::vector<std::pair<std::string, Name::Kind>> rows = {
      {"last.pt", unnumbered},
      {"resnet50_best.pth", unnumbered},
      {"acc0.9.pt", unnumbered},
      {"checkpoint.avg5.pt", average},
      {"epoch-30-avg-9.pt", average},
      {"epoch3.pt.tmp", temporary},
      {"tmp-checkpoint-5", temporary},
      {".epoch3.pt", ordinary},
      {"temp0.7_step3.pt", numbered},
      {"", unnumbered},
      {"=-.", unnumbered},
      {std::string(200, '9'), numbered},
  };
  for (const auto& [text, kind] : rows) EXPECT_EQ(read_names({text}).front().kind, kind) << text;
}

}  // namespace
}  // namespace ckavg
