#include "publish/destination.h"

#include "ckavg/average.h"
#include "small_checkpoints.h"
#include "store/files.h"
#include "store/memory/memory_store.h"
#include "testing.h"

namespace ckavg {
namespace {

const Location kOut = "mem://disk/out";

// Something that happens to an earlier output folder, and what the next average is to do about it.
struct DestinationCase {
  std::string title;
  std::function<void(MemoryStore&)> change;
  std::string refusal;
  std::string survivor;  // A file that holds a weight of 42 afterwards.
};

auto saves(const std::string& name) {
  return [name](MemoryStore& store) { store.write(kOut / name, checkpoint_bytes(42)); };
}

std::vector<DestinationCase> destination_cases() {
  return {
      {.title = "Untouched", .change = [](MemoryStore&) {}},
      {.title = "Copied", .change = [](MemoryStore& store) { store.copy(kOut, kOut); }},
      {.title = "SideFileDeleted",
       .change = [](MemoryStore& store) { store.erase(kOut / "config.json"); }},
      {.title = "FileAdded",
       .change = saves("eval/best.safetensors"),
       .survivor = "eval/best.safetensors"},
      {.title = "WeightsAddedBeside",
       .change = saves("ema.safetensors"),
       .survivor = "ema.safetensors.kept-1"},
      {.title = "FineTuned",
       .change = saves("model.safetensors"),
       .refusal = "have changed",
       .survivor = "model.safetensors"},
      {.title = "EditedWithinItsSize",
       .change =
           [](MemoryStore& store) {
             std::string bytes = store.contents(kOut).at(kOut / "model.safetensors");
             store.write(kOut / "model.safetensors",
                         bytes.replace(bytes.size() - 4, 4, bytes_of({42})));
           },
       .refusal = "have changed",
       .survivor = "model.safetensors"},
      {.title = "ConfigEdited",
       .change = [](MemoryStore& store) { store.write(kOut / "config.json", "[]"); },
       .refusal = "'config.json'"},
      {.title = "SavedAgainUnderAnotherName",
       .change =
           [](MemoryStore& store) {
             store.erase(kOut / "model.safetensors");
             saves("model-00001-of-00001.safetensors")(store);
           },
       .refusal = "would displace",
       .survivor = "model-00001-of-00001.safetensors"},
      {.title = "BecameAFile",
       .change = [](MemoryStore& store) { store.write(kOut, checkpoint_bytes(42)); },
       .refusal = "is a file"},
  };
}

class Replacing : public testing::TestWithParam<DestinationCase> {
 protected:
  void SetUp() override {
    for (const int step : {2, 4}) {
      const Location folder = "mem://disk/step" + std::to_string(step);
      store.write(folder / "model.safetensors", checkpoint_bytes(static_cast<float>(step)));
      store.write(folder / "config.json", "{}");
      inputs.push_back(folder);
    }
    average({inputs.front()}, kOut);
  }

  float weight_of(const std::string& name) {
    return weight_in(store.contents(kOut).at(kOut / name));
  }

  void expect_outcome(ErrorKind refusal) {
    const DestinationCase& expected = GetParam();
    if (expected.refusal.empty()) {
      average(inputs, kOut);
      EXPECT_EQ(weight_of("model.safetensors"), 3);
    } else {
      EXPECT_THAT([&] { average(inputs, kOut); }, fails(refusal, expected.refusal));
    }
    if (!expected.survivor.empty()) {
      EXPECT_EQ(weight_of(expected.survivor), 42);
    }
  }

  MemoryStore store;
  std::vector<Location> inputs;
};

TEST_P(Replacing, AfterAChange) {
  GetParam().change(store);
  expect_outcome(ErrorKind::usage);
}

TEST_P(Replacing, WhenTheChangeComesAtTheLastMoment) {
  bool has_changed = false;
  store.before = [&](std::string_view operation, const Location&) {
    if (operation == "commit" && !std::exchange(has_changed, true)) GetParam().change(store);
  };
  expect_outcome(ErrorKind::io);
  EXPECT_TRUE(has_changed);
}

TEST_P(Replacing, WithOverwriteLeavesOnlyTheAverage) {
  GetParam().change(store);
  average(inputs, kOut, {.overwrite = true});
  EXPECT_THAT(list_folder(kOut),
              testing::ElementsAre("ckavg.json", "config.json", "model.safetensors"));
  EXPECT_EQ(weight_of("model.safetensors"), 3);
}

INSTANTIATE_TEST_SUITE_P(, Replacing, testing::ValuesIn(destination_cases()),
                         [](const auto& row) { return row.param.title; });

}  // namespace
}  // namespace ckavg
