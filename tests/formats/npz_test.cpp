// An .npz file is a zip archive of .npy files. Each is a header in Python's syntax, and the data.

#include "codec/bytes.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kNpzSamples = {{.fixture = "npz",
                                          .format = "npz",
                                          .suffix = ".npz",
                                          .weights = with_donors_counter,
                                          .moment = "optimizer/m"}};
INSTANTIATE_TEST_SUITE_P(Npz, EveryFormat, testing::ValuesIn(kNpzSamples), sample_name);

class NpzFormat : public FormatTest {
 protected:
  static std::string npy(std::string_view descr, std::string_view shape, std::string_view data,
                         char version = 1) {
    const std::string header = "{'descr': '" + std::string(descr) +
                               "', 'fortran_order': False, 'shape': " + std::string(shape) +
                               ", }\n";
    std::string bytes = std::string("\x93NUMPY") + version + '\0';
    version == 1 ? put<uint16_t>(bytes, header.size()) : put<uint32_t>(bytes, header.size());
    return bytes.append(header).append(data);
  }
};

TEST_F(NpzFormat, WritesTheMembersThatNumPyWritesForTheMean) {
  load("npz");
  average({"npz/1.npz", "npz/2.npz"}, "average.npz", {.integers = Integers::mean});
  for (const char* member : {"w.npy", "b.npy", "count.npy"}) {
    EXPECT_EQ(zip_member("average.npz", member), zip_member("npz/mean.npz", member));
  }
}

// In this fixture, "w" is also in Fortran order.
TEST_F(NpzFormat, AveragesACompressedFileWithAStoredOne) {
  load("npz");
  load("npz_compressed");
  EXPECT_EQ(weights_in("npz_compressed/2.npz"), model_at(2));
  average({"npz_compressed/1.npz", "npz/2.npz"}, "average.npz");
  EXPECT_EQ(weights_in("average.npz"), with_donors_counter(1.5, 1));
  EXPECT_EQ(tensor_in("average.npz", "optimizer/m"), moment_at(1, {2}));
  EXPECT_NE(zip_member("average.npz", "w.npy").find("'fortran_order': True"), std::string::npos);
}

TEST_F(NpzFormat, DropsTheOptimizer) {
  load("npz");
  average({"npz/1.npz", "npz/2.npz"}, "average.npz", {.drop_optimizer = true});
  EXPECT_EQ(tensors_in("average.npz"), with_donors_counter(1.5, 1));
}

TEST_F(NpzFormat, ReadsOtherWritersHeaders) {
  const std::string data = float_bytes(floats({1, 2}));
  write("file.npz", zip_of({{"python2.npy", npy("<f4", "(1L, 2L)", data)},
                            {"version2.npy", npy("<f4", "(2,)", data, 2)},
                            {"mlx.npy", npy("<V2", "()", "\xc0\x3f")}}));
  const Arrays expected = {{"python2", {DType::float32, {1, 2}, {1, 2}}},
                           {"version2", floats({1, 2})},
                           {"mlx", {DType::bfloat16, {}, {1.5}}}};
  EXPECT_EQ(tensors_in("file.npz"), expected);
}

TEST_F(NpzFormat, TakesSettingsAndTextFromTheDonor) {
  for (const char number : {'1', '2'}) {
    const std::string text(2, number);
    const double save = number - '0';
    write(text, zip_of({{"w.npy", npy("<f4", "(3,)", float_bytes(vector_at(save)))},
                        {"special:model.yml.npy", npy("|i1", "(2,)", text)},
                        {"label.npy", npy("|S2", "()", text)},
                        {"notes.txt", text}}));
  }
  EXPECT_EQ(names_in("11", Role::bookkeeping), (Names{"label", "special:model.yml"}));
  average({"11", "22"}, "average.npz", {.integers = Integers::mean});
  EXPECT_EQ(tensor_in("average.npz", "w"), vector_at(1.5));
  for (const char* member : {"special:model.yml.npy", "label.npy", "notes.txt"}) {
    EXPECT_EQ(zip_member("average.npz", member), zip_member("11", member));
  }
}

TEST_F(NpzFormat, RefusesAMalformedArray) {
  const std::string data = float_bytes(floats({1, 2}));
  for (const std::string& member :
       {npy("<f4", "(3,)", data), npy("<f4", "(1,)", data), npy("<f4", "(2,)", data).substr(0, 30),
        npy("<f4", "(99999999999999999999,)", data), std::string("this is not an array")}) {
    write("bad.npz", zip_of({{"weight.npy", member}}));
    EXPECT_TRUE(open_fails("bad.npz", ErrorKind::corrupt, {"bad.npz", "weight"})) << member;
  }
}

TEST_F(NpzFormat, RefusesToAverageBigEndianNumbers) {
  write("1.npz", zip_of({{"w.npy", npy("<f4", "(3,)", float_bytes(vector_at(1)))},
                         {"swapped.npy", npy(">f2", "(1,)", "\x3c\x01")}}));
  write("2.npz", zip_of({{"w.npy", npy("<f4", "(3,)", float_bytes(vector_at(2)))},
                         {"swapped.npy", npy(">f2", "(1,)", "\x40\x01")}}));
  EXPECT_TRUE(average_fails({"1.npz", "2.npz"}, ErrorKind::unsupported, {"swapped", "big-endian"}));
}

}  // namespace
}  // namespace ckavg::format_tests
