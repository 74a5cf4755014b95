// The two containers of torch.save: the zip archive, and the legacy stream of pickles.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kTorchSamples = {{.fixture = "torch_zip",
                                            .format = "torch",
                                            .suffix = ".pt",
                                            .key = "model",
                                            .moment = "optimizer.state.0.momentum_buffer"},
                                           {.fixture = "torch_legacy",
                                            .format = "torch-legacy",
                                            .suffix = ".pt",
                                            .key = "model",
                                            .moment = "optimizer.state.0.momentum_buffer",
                                            .has_checksums = false,
                                            .has_provenance = false}};
INSTANTIATE_TEST_SUITE_P(Torch, EveryFormat, testing::ValuesIn(kTorchSamples), sample_name);

// The tensors of the fixtures "torch_zip_views" and "torch_legacy_views".
Arrays views_at(double save) {
  Arrays views = {{"embedding", floats({1, 2})},
                  {"head", floats({1, 2})},
                  {"transposed", {DType::float32, {3, 2}, {1, 4, 2, 5, 3, 6}}},
                  {"stepped", floats({3, 5, 7})},
                  {"expanded", {DType::float32, {2, 2}, {1, 2, 1, 2}}},
                  {"front", floats({1, 2, 3})},
                  {"back", floats({2, 3, 4})},
                  {"empty", {DType::float32, {0, 3}, {}}},
                  {"double", {DType::float64, {2}, {1, 2}}},
                  {"half", {DType::float16, {2}, {1, 2}}},
                  {"brain", {DType::bfloat16, {2}, {1, 2}}}};
  for (auto& [name, array] : views) {
    for (double& value : array.values) value *= save;
  }
  return views;
}

// Runs on both containers. The parameter is the name of a fixture.
class TorchContainer : public FormatTest, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override {
    load_as(std::string("formats/") + GetParam(), "state");
    load_as(std::string("formats/") + GetParam() + "_views", "views");
  }
};
INSTANTIATE_TEST_SUITE_P(Torch, TorchContainer, testing::Values("torch_zip", "torch_legacy"));

TEST_P(TorchContainer, ReadsViewsByTheirOffsetsAndStrides) {
  EXPECT_EQ(tensors_in("views/2.pt"), views_at(2));
  EXPECT_TRUE(are_tied("views/2.pt", "embedding", "head"));
  EXPECT_FALSE(are_tied("views/2.pt", "front", "back"));
}

TEST_P(TorchContainer, AveragesViewsAndKeepsTies) {
  average({"views/1.pt", "views/2.pt"}, "average.pt");
  EXPECT_EQ(tensors_in("average.pt"), views_at(1.5));
  EXPECT_TRUE(are_tied("average.pt", "embedding", "head"));
}

TEST_P(TorchContainer, AnExcludedViewKeepsItsValuesWhereItOverlapsAnAveragedOne) {
  average({"views/1.pt", "views/2.pt"}, "average.pt", {.exclude = {"back"}});
  EXPECT_EQ(tensor_in("average.pt", "front"), floats({1.5, 3, 4.5}));
  EXPECT_EQ(tensor_in("average.pt", "back"), floats({2, 3, 4}));
}

TEST_P(TorchContainer, DropsTheOptimizerAndKeepsOtherState) {
  EXPECT_EQ(state_in("state/2.pt", "step"), "2");
  average({"state/2.pt", "state/1.pt"}, "average.pt", {.drop_optimizer = true});
  EXPECT_EQ(names_in("average.pt", Role::optimizer), Names());
  EXPECT_EQ(weights_in("average.pt", {"model"}), model_at(1.5));
  EXPECT_EQ(state_in("average.pt", "step"), "2");
  EXPECT_EQ(read("average.pt").find(float_bytes(moment_at(2, {3}))), std::string::npos);
}

TEST_P(TorchContainer, ConvertsToSafetensorsWithEachViewPacked) {
  average({"views/1.pt", "views/2.pt"}, "average.safetensors");
  EXPECT_EQ(open("average.safetensors")->format.name, "safetensors");
  EXPECT_EQ(tensors_in("average.safetensors"), views_at(1.5));
}

class TorchFormat : public FormatTest {
 protected:
  // A pickle of {"w": tensor}. The tensor has `size` elements, from element `offset` of the float32
  // storage "0".
  static std::string pickle_of(char offset, char size) {
    return std::string("\x80\x02}U\x01wctorch._utils\n_rebuild_tensor_v2\n") +
           "((U\x07storagectorch\nFloatStorage\nU\x01"
           "0U\x03"
           "cpuK\x02tQ" +  // The storage.
           'K' +
           offset + 'K' + size + "\x85K\x01\x85" +  // The offset, the shape and the strides.
           "\x89}tRs.";
  }
};

TEST_F(TorchFormat, RefusesATensorThatItsStorageDoesNotHold) {
  const std::string data = float_bytes(floats({5, 7}));
  write("sound.pt", zip_of({{"a/data.pkl", pickle_of(1, 1)}, {"a/data/0", data}}));
  EXPECT_EQ(tensor_in("sound.pt", "w"), floats({7}));

  write("long.pt", zip_of({{"a/data.pkl", pickle_of(1, 2)}, {"a/data/0", data}}));
  EXPECT_TRUE(open_fails("long.pt", ErrorKind::corrupt, {"long.pt", "'w'"}));
  write("absent.pt", zip_of({{"a/data.pkl", pickle_of(1, 1)}, {"a/data/1", data}}));
  EXPECT_TRUE(open_fails("absent.pt", ErrorKind::corrupt, {"absent.pt", "storage '0'"}));
}

TEST_F(TorchFormat, SaysWhatOtherZipArchivesAre) {
  const std::string_view empty_dict = "\x80\x02}.";
  write("big.pt", zip_of({{"a/data.pkl", empty_dict}, {"a/byteorder", "big"}}));
  EXPECT_TRUE(open_fails("big.pt", ErrorKind::unsupported, {"big.pt", "big-endian"}));
  write("script.pt", zip_of({{"a/data.pkl", empty_dict}, {"a/constants.pkl", empty_dict}}));
  EXPECT_TRUE(open_fails("script.pt", ErrorKind::unsupported, {"script.pt", "TorchScript"}));
  write("notes.zip", zip_of({{"notes.txt", "text"}}));
  EXPECT_TRUE(open_fails("notes.zip", ErrorKind::corrupt, {"notes.zip", "data.pkl"}));
}

TEST_F(TorchFormat, AZipOutputHasTheDonorsPickleAndAlignedStorages) {
  load("torch_zip");
  average({"torch_zip/1.pt", "torch_zip/2.pt"}, "average.pt");
  EXPECT_EQ(zip_member("average.pt", "archive/data.pkl"),
            zip_member("torch_zip/1.pt", "1/data.pkl"));
  EXPECT_EQ(zip_member("average.pt", "archive/data/0"), float_bytes(matrix_at(1.5)));

  const std::string bytes = read("average.pt");
  EXPECT_EQ(bytes.find(float_bytes(matrix_at(1.5))) % 64, 0U);
  EXPECT_EQ(bytes.find(float_bytes(vector_at(1.5))) % 64, 0U);
  // With this record, torch.load would assume the offsets of its own writer.
  EXPECT_NE(read("torch_zip/1.pt").find(".format_version"), std::string::npos);
  EXPECT_EQ(bytes.find(".format_version"), std::string::npos);
}

TEST_F(TorchFormat, AveragesAPickledModuleButNotItsPlainAttributes) {
  load("torch_module");
  EXPECT_EQ(names_in("torch_module/1.pt", Role::attribute), Names{"cache"});
  EXPECT_EQ(average({"torch_module/1.pt", "torch_module/2.pt"}, "average.pt"),
            Names{"weights-not-averaged"});
  EXPECT_EQ(weights_in("average.pt"), model_at(1.5));
  EXPECT_EQ(tensor_in("average.pt", "cache"), moment_at(1, {2}));
}

TEST_F(TorchFormat, AveragesAZipWithALegacyFileInTheDonorsContainer) {
  load("torch_zip_views");
  load("torch_legacy_views");
  average({"torch_legacy_views/1.pt", "torch_zip_views/2.pt"}, "average.pt");
  EXPECT_EQ(open("average.pt")->format.name, "torch-legacy");
  EXPECT_EQ(tensors_in("average.pt"), views_at(1.5));
}

TEST_F(TorchFormat, AveragesWhatPython2Saved) {
  load_as("python2/1.pt", "1.pt");  // Each is filled with the number in its name.
  load_as("python2/3.pt", "3.pt");
  average({"1.pt", "3.pt"}, "average.pt");
  EXPECT_EQ(tensor_in("average.pt", "model.0.weight"),
            (Array{DType::float32, {2, 2}, {2, 2, 2, 2}}));
  EXPECT_EQ(tensor_in("average.pt", "model.1.running_var"), floats({2, 2}));
}

}  // namespace
}  // namespace ckavg::format_tests
