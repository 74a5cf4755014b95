#include "select/selection.h"

#include "small_checkpoints.h"
#include "store/memory/memory_store.h"
#include "testing.h"

namespace ckavg {
namespace {

using Texts = std::vector<std::string>;

struct File {
  std::string name;
  float weight;  // Files with the same one are copies.
  std::string stored = "{}";
};

struct SelectionCase {
  std::string title;
  std::vector<File> files;
  Selection selection = {.last = 2};
  Texts chosen;
  Texts warnings;
  std::string refusal;
};

std::string at(int step) { return R"({"step":")" + std::to_string(step) + R"("})"; }
std::string in_epoch(int epoch) { return R"({"epoch":")" + std::to_string(epoch) + R"("})"; }

std::vector<SelectionCase> selection_cases() {
  return {
      {.title = "StepsInNamesBeatStoredEpochs",
       .files = {{"step_100.ckpt", 1, in_epoch(0)},
                 {"step_200.ckpt", 2, in_epoch(0)},
                 {"step_300.ckpt", 3, in_epoch(1)},
                 {"step_400.ckpt", 4, in_epoch(1)}},
       .chosen = {"step_400.ckpt", "step_300.ckpt"}},
      {.title = "BestAndLastTakePartByWhatTheyStore",
       .files = {{"epoch1.pt", 1, in_epoch(1)},
                 {"epoch5.pt", 5, in_epoch(5)},
                 {"best.pt", 6, in_epoch(6)},
                 {"last.pt", 7, in_epoch(7)}},
       .selection = {.last = 3},
       .chosen = {"last.pt", "best.pt", "epoch5.pt"}},
      {.title = "BestAndLastAlone",
       .files = {{"best.pt", 6, in_epoch(6)}, {"last.pt", 7, in_epoch(7)}},
       .chosen = {"last.pt", "best.pt"}},
      {.title = "ACopyCountsOnce",
       .files = {{"epoch1.pt", 1}, {"epoch2.pt", 2}, {"last.pt", 2, in_epoch(1)}},
       .chosen = {"epoch2.pt", "epoch1.pt"}},
      {.title = "ACopyOfAnOldOneWithNoStep",
       .files =
           {{"m1.pt", 1}, {"m2.pt", 2}, {"m3.pt", 3}, {"m4.pt", 4}, {"m5.pt", 5}, {"best.pt", 1}},
       .chosen = {"m5.pt", "m4.pt"}},
      {.title = "OtherWeightsWithNoStep",
       .files = {{"epoch1.pt", 1}, {"epoch2.pt", 2}, {"final.pt", 3}},
       .chosen = {"epoch2.pt", "epoch1.pt"},
       .warnings = {"unplaced-checkpoint"}},
      {.title = "OtherWeightsAtOneStep",
       .files = {{"step1.pt", 1, at(1)}, {"step2.pt", 2, at(2)}, {"last.pt", 9, at(2)}},
       .chosen = {"last.pt", "step2.pt"},
       .warnings = {"same-step"}},
      {.title = "ALoneFileOfAnotherFoldThatIsNewer",
       .files = {{"fold0_epoch1.pt", 1}, {"fold0_epoch2.pt", 2}, {"fold1_epoch3.pt", 3}},
       .chosen = {"fold0_epoch2.pt", "fold0_epoch1.pt"},
       .warnings = {"unplaced-checkpoint"}},
      {.title = "ALoneFileOfAnotherFoldThatIsOlder",
       .files = {{"fold0_epoch2.pt", 1}, {"fold0_epoch3.pt", 2}, {"fold1_epoch1.pt", 3}},
       .chosen = {"fold0_epoch3.pt", "fold0_epoch2.pt"}},
      {.title = "StraysThatCannotMatter",
       .files = {{"ep1.pt", 1},
                 {"ep2.pt", 2},
                 {"pretrained.pt", 7, in_epoch(90)},
                 {"ema.pt", 8},
                 {"ep3.pt.tmp", 9},
                 {"avg_ep9.pt", 10},
                 {"optimizer_ep1.pt", 11},
                 {"optimizer_ep2.pt", 12}},
       .chosen = {"ep2.pt", "ep1.pt"}},
      {.title = "SlotsThatAreUsedInTurn",
       .files = {{"slot0.pt", 6, at(600)},
                 {"slot1.pt", 2, at(200)},
                 {"slot2.pt", 3, at(300)},
                 {"slot3.pt", 4, at(400)},
                 {"slot4.pt", 5, at(500)}},
       .chosen = {"slot0.pt", "slot4.pt"}},
      {.title = "StoredStepsAgainstNamedOnes",
       .files = {{"step1.pt", 1, at(30)}, {"step2.pt", 2, at(20)}},
       .chosen = {"step1.pt", "step2.pt"},
       .warnings = {"uncertain-order"}},
      {.title = "EpochAndStepFilesMergeByWhatTheyStore",
       .files = {{"epoch1.pt", 1, at(100)},
                 {"epoch2.pt", 3, at(200)},
                 {"step150.pt", 2, at(150)},
                 {"step200.pt", 3, at(200)}},
       .chosen = {"epoch2.pt", "step150.pt"}},
      {.title = "EpochAndStepFilesThatStoreNothing",
       .files = {{"epoch1.pt", 1}, {"epoch2.pt", 3}, {"step150.pt", 2}, {"step250.pt", 4}},
       .refusal = "nothing says whether"},
      {.title = "HashesForNames",
       .files = {{"a3f9c1.pt", 2, at(20)}, {"77be0d.pt", 3, at(30)}, {"c01dfe.pt", 1, at(10)}},
       .chosen = {"77be0d.pt", "a3f9c1.pt"}},
      {.title = "FoldersThatWrapAFile",
       .files = {{"step_9/model.pt", 1},
                 {"step_10/model.pt", 2},
                 {"step_9/optimizer.pt", 3},
                 {"step_10/optimizer.pt", 4}},
       .chosen = {"step_10/model.pt", "step_9/model.pt"}},
      {.title = "Ranks",
       .files = {{"consolidated.00.pth", 1}, {"consolidated.01.pth", 2}},
       .refusal = "several ranks"},
      {.title = "TwoCallbacksThatShareACheckpoint",
       .files = {{"every-epoch=1.ckpt", 1},
                 {"every-epoch=2.ckpt", 2},
                 {"top-epoch=2.ckpt", 2},
                 {"top-epoch=3.ckpt", 3}},
       .selection = {.last = 3},
       .chosen = {"top-epoch=3.ckpt", "every-epoch=2.ckpt", "every-epoch=1.ckpt"}},
      {.title = "OnlyOneSeriesHasTheMetric",
       .files = {{"every-epoch=1.ckpt", 1},
                 {"every-epoch=2.ckpt", 2},
                 {"every-epoch=3.ckpt", 3},
                 {"top-epoch=4-val_loss=0.3.ckpt", 4},
                 {"top-epoch=5-val_loss=0.4.ckpt", 5}},
       .selection = {.best = 2, .metric = "val_loss"},
       .chosen = {"top-epoch=4-val_loss=0.3.ckpt", "top-epoch=5-val_loss=0.4.ckpt"}},
      {.title = "OneOfTheSeriesHasNoScore",
       .files = {{"epoch=0-val_loss=0.5.ckpt", 0},
                 {"epoch=1-val_loss=0.3.ckpt", 1},
                 {"epoch=2.ckpt", 2}},
       .selection = {.best = 2},
       .chosen = {"epoch=1-val_loss=0.3.ckpt", "epoch=0-val_loss=0.5.ckpt"}},
      {.title = "ScoresNeedNoOrder",
       .files = {{"net_acc0.7.pt", 1}, {"net_acc0.9.pt", 2}, {"net_acc0.8.pt", 3}},
       .selection = {.best = 2},
       .chosen = {"net_acc0.9.pt", "net_acc0.8.pt"}},
      {.title = "ScoresGiveNoOrder",
       .files = {{"net_acc0.7.pt", 1}, {"net_acc0.9.pt", 2}},
       .refusal = "cannot be put in order"},
      {.title = "SeveralMetrics",
       .files = {{"ep1_acc0.7_loss0.2.pt", 1}, {"ep2_acc0.9_loss0.3.pt", 2}},
       .selection = {.best = 1},
       .refusal = "several metrics"},
      {.title = "AMetricThatCouldBeTwo",
       .files = {{"ep1.pt", 1, R"({"val_loss":"1","eval_loss":"2"})"}},
       .selection = {.best = 1, .metric = "loss"},
       .refusal = "could be several"},
  };
}

class Choosing : public testing::TestWithParam<SelectionCase> {};

TEST_P(Choosing, FromARun) {
  const SelectionCase& expected = GetParam();
  MemoryStore store;
  const Location folder = "mem://disk";
  for (const File& file : expected.files) {
    store.write(folder / "run" / file.name, checkpoint_bytes(file.weight, file.stored));
  }
  const auto run = [&] { return choose({folder / "run"}, expected.selection); };
  if (!expected.refusal.empty()) {
    EXPECT_THAT(run, fails(ErrorKind::selection, expected.refusal));
    return;
  }
  const Choice choice = run();
  Texts chosen;
  for (const Choice::Input& input : choice.inputs)
    chosen.push_back(input.path.lexically_relative(folder / "run"));
  EXPECT_EQ(chosen, expected.chosen);
  EXPECT_EQ(warning_codes(choice.diagnostics), expected.warnings);
}

INSTANTIATE_TEST_SUITE_P(, Choosing, testing::ValuesIn(selection_cases()),
                         [](const auto& row) { return row.param.title; });

}  // namespace
}  // namespace ckavg
