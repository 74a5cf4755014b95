// Keras 3 saves weights in an HDF5 file, either by itself or in a zip archive with the config.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

// Keras names a layer's variables by their positions.
Arrays keras_variables(double save, int donor) {
  return {{"layers/identity/vars/0", matrix_at(save)},
          {"layers/identity/vars/1", vector_at(save)},
          {"layers/identity/vars/2", counter_at(donor)}};
}

const std::vector<Sample> kKerasSamples = {{.fixture = "keras",
                                            .format = "keras",
                                            .suffix = ".keras",
                                            .weights = keras_variables,
                                            .moment = "optimizer/vars/2",
                                            .casts = false},
                                           {.fixture = "keras_weights",
                                            .format = "hdf5",
                                            .suffix = ".weights.h5",
                                            .weights = keras_variables,
                                            .moment = "optimizer/vars/2",
                                            .casts = false,
                                            .has_checksums = false}};
INSTANTIATE_TEST_SUITE_P(Keras, EveryFormat, testing::ValuesIn(kKerasSamples), sample_name);

class KerasFormat : public FormatTest {
 protected:
  // Turns an HDF5 file of save 1 into that of the mean.
  void put_mean_in(std::string_view file) {
    replace(file, float_bytes(matrix_at(1)), float_bytes(matrix_at(1.5)));
    replace(file, float_bytes(vector_at(1)), float_bytes(vector_at(1.5)));
  }
};

TEST_F(KerasFormat, AnOutputIsTheDonorWithOtherValuesAndATrailer) {
  load_as("formats/keras_weights", "run");
  average({"run/1.weights.h5", "run/2.weights.h5"}, "average.weights.h5");
  put_mean_in("run/1.weights.h5");
  const std::string expected = read("run/1.weights.h5") + "\nckavg {";
  EXPECT_EQ(read("average.weights.h5").substr(0, expected.size()), expected);

  // A second average replaces the trailer, and does not add another.
  average({"average.weights.h5"}, "again.weights.h5");
  EXPECT_EQ(read("again.weights.h5").rfind("\nckavg {"), expected.rfind("\nckavg {"));
}

TEST_F(KerasFormat, AnArchiveKeepsItsOtherMembers) {
  load("keras");
  average({"keras/1.keras", "keras/2.keras"}, "average.keras");
  for (const char* member : {"config.json", "metadata.json"}) {
    EXPECT_EQ(zip_member("average.keras", member), zip_member("keras/1.keras", member));
  }
  write("expected.h5", zip_member("keras/1.keras", "model.weights.h5"));
  put_mean_in("expected.h5");
  EXPECT_EQ(zip_member("average.keras", "model.weights.h5"), read("expected.h5"));
}

TEST_F(KerasFormat, AKeySelectsWholeGroups) {
  load("keras");
  EXPECT_EQ(weights_in("keras/2.keras", {"layers/identity"}), keras_variables(2, 2));
  EXPECT_TRUE(average_fails({"keras/1.keras", "keras/2.keras"}, ErrorKind::selection,
                            {"layers/ident"}, {.keys = {"layers/ident"}}));
}

TEST_F(KerasFormat, DropsTheOptimizerOnlyByConverting) {
  load("keras");
  EXPECT_TRUE(average_fails({"keras/1.keras", "keras/2.keras"}, ErrorKind::unsupported,
                            {"--drop-optimizer"}, {.drop_optimizer = true}));
  average({"keras/1.keras", "keras/2.keras"}, "average.safetensors");
  EXPECT_EQ(tensors_in("average.safetensors"), keras_variables(1.5, 1));
}

// h5py wrote this seed, with the attribute by which Keras marks two raw bytes as bfloat16.
TEST_F(KerasFormat, ReadsBfloat16) {
  load_as("seeds/hdf5/weights", "seed.h5");
  EXPECT_EQ(tensor_in("seed.h5", "b"), (Array{DType::bfloat16, {1}, {1}}));
}

TEST_F(KerasFormat, RefusesAnArchiveWithoutWeights) {
  write("empty.keras", zip_of({{"metadata.json", "{}"}, {"config.json", "{}"}}));
  EXPECT_TRUE(
      open_fails("empty.keras", ErrorKind::unsupported, {"empty.keras", "model.weights.h5"}));
}

}  // namespace
}  // namespace ckavg::format_tests
