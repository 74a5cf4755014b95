#include <numeric>

#include "ckavg/weights.h"
#include "small_checkpoints.h"
#include "store/files.h"
#include "store/memory/memory_store.h"
#include "testing.h"

namespace ckavg {
namespace {

class Collector final : public WeightSink {
 public:
  void begin(const std::vector<WeightInfo>& all) override {
    tensors = all;
    bytes.resize(all.size());
  }

  void write(size_t tensor, uint64_t offset, std::string_view piece) override {
    if (++pieces == fails_at) throw std::runtime_error("the sink is full");
    EXPECT_GE(tensor, std::exchange(latest, tensor));
    EXPECT_EQ(offset, bytes.at(tensor).size());
    bytes.at(tensor) += piece;
  }

  std::vector<WeightInfo> tensors;
  std::vector<std::string> bytes;
  size_t latest = 0;
  int pieces = 0;
  int fails_at = 0;
};

constexpr size_t kLong = 1'000'000;

std::vector<float> ramp_from(float first) {
  std::vector<float> values(kLong);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Location save_ramp(const std::string& name, float first) {
  const std::string header =
      R"({"a":{"dtype":"F32","shape":[1000,1000],"data_offsets":[0,4000000]},)"
      R"("empty":{"dtype":"F32","shape":[0],"data_offsets":[4000000,4000000]},)"
      R"("z":{"dtype":"F32","shape":[1],"data_offsets":[4000000,4000004]}})";
  std::string bytes;
  put<uint64_t>(bytes, header.size());
  const Location path = "mem://read-weights/" + name;
  replace_small_file(path, bytes + header + bytes_of(ramp_from(first)) + bytes_of({first}), false);
  return path;
}

TEST(ReadWeights, TensorsArriveInOrderWhateverTheThreads) {
  const MemoryStore store;
  const std::vector<Location> inputs = {save_ramp("one", 1), save_ramp("three", 3)};
  for (const unsigned threads : {1U, 7U}) {
    Collector sink;
    const AverageResult result = read_weights(inputs, sink, {.run = {.threads = threads}});
    ASSERT_EQ(sink.tensors.size(), 3);
    EXPECT_EQ(sink.tensors[0].name, "a");
    EXPECT_EQ(sink.tensors[0].dtype, "float32");
    EXPECT_THAT(sink.tensors[0].shape, testing::ElementsAre(1000, 1000));
    EXPECT_TRUE(sink.bytes == (std::vector{bytes_of(ramp_from(2)), std::string(), bytes_of({2})}));
    EXPECT_EQ(result.inputs.size(), 2);
    EXPECT_TRUE(result.output.empty());
  }
}

TEST(ReadWeights, AnExceptionFromTheSinkStopsEveryThread) {
  const MemoryStore store;
  Collector sink;
  sink.fails_at = 3;
  EXPECT_THAT([&] { read_weights({save_ramp("one", 1)}, sink, {.run = {.threads = 7}}); },
              testing::ThrowsMessage<std::runtime_error>("the sink is full"));
  EXPECT_EQ(sink.pieces, 3);
}

}  // namespace
}  // namespace ckavg
