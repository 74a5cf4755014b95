// A safetensors file is the size of its header in 8 bytes, the header in JSON, and the data.

#include "codec/bytes.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kSafetensorsSamples = {{.fixture = "safetensors",
                                                  .format = "safetensors",
                                                  .suffix = ".safetensors",
                                                  .has_checksums = false}};
INSTANTIATE_TEST_SUITE_P(Safetensors, EveryFormat, testing::ValuesIn(kSafetensorsSamples),
                         sample_name);

class SafetensorsFormat : public FormatTest {
 protected:
  void write_file(std::string_view file, std::string_view header, std::string_view data) {
    std::string bytes;
    put<uint64_t>(bytes, header.size());
    write(file, bytes.append(header).append(data));
  }

  testing::AssertionResult is_refused(std::string_view header, size_t data_size, Words said,
                                      ErrorKind kind = ErrorKind::corrupt) {
    write_file("malformed", header, std::string(data_size, '\0'));
    testing::AssertionResult names_file = open_fails("malformed", kind, {"malformed"});
    return names_file ? open_fails("malformed", kind, said) : names_file;
  }
};

TEST_F(SafetensorsFormat, WritesExactlyTheseBytes) {
  // The half is first in the inputs, which leaves the floats unaligned.
  const std::string_view header = R"({"h":{"dtype":"F16","shape":[],"data_offsets":[0,2]},)"
                                  R"("w":{"dtype":"F32","shape":[2],"data_offsets":[2,10]}})";
  write_file("1", header, std::string("\x00\x3c", 2) + float_bytes(floats({1, -2})));  // h = 1
  write_file("2", header, std::string("\x00\x42", 2) + float_bytes(floats({2, -6})));  // h = 3
  average({"1", "2"}, "average");

  // The record of the inputs is not this format's concern, and has a length of its own.
  const std::string found = read("average");
  const size_t start = found.find(R"("ckavg":")");
  const size_t end = found.find(R"("format":"pt")");
  ASSERT_LT(start, end);
  ASSERT_NE(end, std::string::npos);
  std::string text = R"({"__metadata__":{)" + found.substr(start, end - start) +
                     R"("format":"pt"},)"
                     R"("w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                     R"("h":{"dtype":"F16","shape":[],"data_offsets":[8,10]}})";
  while (text.size() % 8 != 0) text += ' ';
  write_file("expected", text, std::string_view("\x00\x00\xc0\x3f\x00\x00\x80\xc0\x00\x40", 10));
  EXPECT_EQ(found, read("expected"));
}

TEST_F(SafetensorsFormat, KeepsTheDonorsMetadataButNotTheHashesOfItsWeights) {
  const std::string tensor = R"("w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})";
  write_file("1", R"({"__metadata__":{"note":"one","sshs_model_hash":"ab"},)" + tensor,
             float_bytes(floats({1, 2})));
  write_file("2", R"({"__metadata__":{"note":"two"},)" + tensor, float_bytes(floats({2, 4})));
  average({"1", "2"}, "average");
  EXPECT_EQ(state_in("1", "sshs_model_hash"), R"("ab")");
  EXPECT_EQ(state_in("average", "sshs_model_hash"), "null");
  EXPECT_EQ(state_in("average", "note"), R"("one")");
}

TEST_F(SafetensorsFormat, ReadsTensorsInAnyOrderAndEmptyOnes) {
  write_file("file",
             R"( {"a":{"dtype":"I16","shape":[1,1],"data_offsets":[1,3]},)"
             R"("b":{"dtype":"F64","shape":[2,0],"data_offsets":[1,1]},)"
             R"("c":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}} )",
             "\x01\xfe\xff");
  const Arrays expected = {{"a", {DType::int16, {1, 1}, {-2}}},
                           {"b", {DType::float64, {2, 0}, {}}},
                           {"c", {DType::boolean, {}, {1}}}};
  EXPECT_EQ(tensors_in("file"), expected);
}

TEST_F(SafetensorsFormat, CarriesOverPackedCodesThatAreEqual) {
  const std::string_view header = R"({"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                                  R"("q":{"dtype":"F4","shape":[4],"data_offsets":[8,10]}})";
  write_file("1", header, float_bytes(floats({1, 2})) + "\x12\x34");
  write_file("2", header, float_bytes(floats({2, 4})) + "\x12\x34");
  average({"1", "2"}, "average");
  const std::string found = read("average");
  EXPECT_NE(found.find(R"("q":{"dtype":"F4","shape":[4],)"), std::string::npos);
  EXPECT_EQ(found.substr(found.size() - 10), float_bytes(floats({1.5, 3})) + "\x12\x34");

  write_file("2", header, float_bytes(floats({2, 4})) + "\x12\x35");
  EXPECT_TRUE(average_fails({"1", "2"}, ErrorKind::unsupported, {"'q'", "F4"}));
}

TEST_F(SafetensorsFormat, RefusesAMalformedTensor) {
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})", 8,
                         {"'w'", "[3]", "[0, 8]"}));
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F32","shape":[2],"data_offsets":[8,0]}})", 8,
                         {"'w'", "[8, 0]"}));
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F32","shape":[-2],"data_offsets":[0,8]}})", 8,
                         {"'w'", "shape"}));
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F32","shape":[2]}})", 8, {"'w'", "data_offsets"}));
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F4","shape":[3],"data_offsets":[0,1]}})", 1, {"'w'"}));
  EXPECT_TRUE(is_refused(R"({"w":{"dtype":"F24","shape":[1],"data_offsets":[0,3]}})", 3,
                         {"'w'", "F24"}, ErrorKind::unsupported));
  // In 64 bits, the product of these sizes wraps to 0.
  EXPECT_TRUE(is_refused(
      R"({"w":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0, {}));
}

TEST_F(SafetensorsFormat, RefusesTensorsThatDoNotFillTheFileExactly) {
  const std::string first = R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]})";
  EXPECT_TRUE(is_refused(first + R"(,"gap":{"dtype":"U8","shape":[2],"data_offsets":[3,5]}})", 5,
                         {"'gap'"}));
  EXPECT_TRUE(is_refused(first + R"(,"overlap":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                         3, {"'overlap'"}));
  EXPECT_TRUE(is_refused(first + "}", 9, {"7 bytes"}));
}

TEST_F(SafetensorsFormat, RefusesAMalformedHeader) {
  const std::string tensor = R"("w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]})";
  EXPECT_TRUE(is_refused("{" + tensor, 2, {"JSON"}));
  EXPECT_TRUE(is_refused("{" + tensor + "," + tensor + "}", 2, {"'w'"}));
  EXPECT_TRUE(is_refused("{" + tensor + R"(,"__metadata__":{"step":5}})", 2, {"__metadata__"}));
}

}  // namespace
}  // namespace ckavg::format_tests
