// A TensorFlow bundle is an index and data files with a common prefix. Its variables are known by
// their names (TensorFlow 1) or by a graph of objects (TensorFlow 2). A SavedModel holds a bundle.

#include "codec/sstable.h"
#include "formats/open.h"
#include "formats/tensorflow/state_file.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

// The variables of the fixture "tensorflow_names", in which "w" is partitioned between its columns.
Arrays named_variables(double save, int donor) {
  Arrays variables = with_donors_counter(save, donor);
  variables["global_step"] = {DType::int64, {}, {static_cast<double>(donor)}};
  variables["beta1_power"] = moment_at(donor, {});
  return variables;
}

const std::vector<Sample> kTensorFlowSamples = {
    {.fixture = "tensorflow_names",
     .format = "tensorflow",
     .weights = named_variables,
     .donor = 2,
     .casts = false,
     .required = {{.name = "model.ckpt-2.data-00000-of-00001",
                   .if_missing = ErrorKind::io,
                   .prefix = "/model.ckpt-2"}}},
    {.fixture = "tensorflow_objects",
     .format = "tensorflow",
     .weights = with_donors_counter,
     .donor = 2,
     .moment = "model/b/.OPTIMIZER_SLOT/optimizer/momentum",
     .casts = false,
     .required = {{.name = "ckpt-2.data-00000-of-00001",
                   .if_missing = ErrorKind::io,
                   .prefix = "/ckpt-2"}}},
    {.fixture = "saved_model",
     .format = "saved-model",
     .weights = with_donors_counter,
     .casts = false,
     .required = {{"variables/variables.data-00000-of-00001", ErrorKind::io},
                  {.name = "variables/variables.index",
                   .if_missing = ErrorKind::unsupported,
                   .called = "no variables"}},
     .copied = {"saved_model.pb"}}};
INSTANTIATE_TEST_SUITE_P(TensorFlow, EveryFormat, testing::ValuesIn(kTensorFlowSamples),
                         sample_name);

using TensorFlowFormat = FormatTest;

TEST_F(TensorFlowFormat, WritesTheBytesThatTensorFlowWritesForTheMean) {
  load_as("formats/tensorflow_names", "run");
  average({"run/1", "run/2"}, "average");
  for (const std::string file : {"/model.ckpt-2.data-00000-of-00001", "/checkpoint"}) {
    EXPECT_EQ(read("average" + file), read("run/mean" + file)) << file;
  }

  // The indexes differ in two ways that no reader sees: TensorFlow compresses the keys' common
  // prefixes, and leaves out the offset of the first variable, "b", since that is 0.
  sstable::Table found = sstable::read(read("average/model.ckpt-2.index"));
  sstable::Table expected = sstable::read(read("run/mean/model.ckpt-2.index"));
  EXPECT_EQ(found.erase("b"), 1U);
  expected.erase("b");
  EXPECT_EQ(found, expected);
}

TEST_F(TensorFlowFormat, OpensABundleByItsPrefixOrAnyOfItsFiles) {
  load_as("formats/tensorflow_names/1", "run");
  load_as("formats/tensorflow_names/2", "run");
  for (const std::string suffix : {"", ".index", ".data-00000-of-00001"}) {
    EXPECT_EQ(tensor_in("run/model.ckpt-2" + suffix, "w"), matrix_at(2));
  }
  EXPECT_EQ(state_in("run/model.ckpt-2", "global_step"), "2");
  EXPECT_EQ(list_checkpoint_names(location_of("run")),
            (Names{"checkpoint", "model.ckpt-1", "model.ckpt-2"}));
}

TEST_F(TensorFlowFormat, CountersAreBookkeepingEvenIfTheyAreFloats) {
  load("tensorflow_names");
  EXPECT_EQ(names_in("tensorflow_names/1", Role::bookkeeping),
            (Names{"beta1_power", "global_step"}));
}

TEST_F(TensorFlowFormat, TheGraphOfObjectsTellsWeightsFromTheRest) {
  load_as("formats/tensorflow_objects", "run");
  EXPECT_EQ(names_in("run/1", Role::weight), (Names{"model/b", "model/count", "model/w"}));
  EXPECT_EQ(names_in("run/1", Role::bookkeeping),
            (Names{"_CHECKPOINTABLE_OBJECT_GRAPH", "save_counter"}));
  average({"run/1", "run/2"}, "average");
  EXPECT_EQ(files_in("average"),
            (Names{"checkpoint", "ckavg.json", "ckpt-2.data-00000-of-00001", "ckpt-2.index"}));
}

TEST_F(TensorFlowFormat, NamesAnIndexThatIsDamagedOrMissing) {
  load_as("formats/tensorflow_objects/2", "run");
  const std::string index = read("run/ckpt-2.index");
  replace("run/ckpt-2.index", "model/b", "model/c");
  EXPECT_TRUE(open_fails("run/ckpt-2", ErrorKind::corrupt, {"run/ckpt-2.index", "checksum"}));
  write("run/ckpt-2.index", index.substr(0, index.size() - 1));
  EXPECT_TRUE(open_fails("run/ckpt-2", ErrorKind::corrupt, {"run/ckpt-2.index"}));

  EXPECT_FALSE(is_remnant(location_of("run/ckpt-2")));
  erase("run/ckpt-2.index");
  EXPECT_TRUE(is_remnant(location_of("run/ckpt-2")));
  EXPECT_TRUE(open_fails("run/ckpt-2", ErrorKind::io, {"run/ckpt-2"}));
}

// The fingerprint holds a hash of the donor's variables, which would be wrong for the output.
TEST_F(TensorFlowFormat, ASavedModelKeepsItsAssetsButNotItsFingerprint) {
  load_as("formats/saved_model", "run");
  write("run/1/assets/vocab.txt", "a\n");
  ASSERT_FALSE(read("run/1/fingerprint.pb").empty());
  average({"run/1", "run/2"}, "average");
  EXPECT_EQ(files_in("average"),
            (Names{"assets/vocab.txt", "ckavg.json", "saved_model.pb",
                   "variables/variables.data-00000-of-00001", "variables/variables.index"}));
}

TEST(TensorFlowState, KeepsOnlyBaseNamesAndDecodesEscapes) {
  const tensorflow::RunState state = tensorflow::parse_state(
      "model_checkpoint_path: \"/elsewhere/caf\\303\\251-2\"\r\n"
      "all_model_checkpoint_paths: \"C:\\\\run\\\\ckpt-1\"\n"
      "all_model_checkpoint_timestamps: 1.5\n"
      "  all_model_checkpoint_paths : 'a\\x41\\\"-2'");
  EXPECT_EQ(state.latest, "caf\xc3\xa9-2");
  EXPECT_EQ(state.all, (Names{"ckpt-1", "aA\"-2"}));
}

TEST(TensorFlowState, EscapesTheNameThatItWrites) {
  EXPECT_EQ(tensorflow::state_naming("a\"b"),
            "model_checkpoint_path: \"a\\042b\"\nall_model_checkpoint_paths: \"a\\042b\"\n");
}

}  // namespace
}  // namespace ckavg::format_tests
