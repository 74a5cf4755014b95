#include "engine/engine.h"

#include "testing.h"

namespace ckavg {
namespace {

constexpr uint64_t kElementCount = 10'000;

// 0, 1, 2... times `scale`.
std::string ramp(float scale) {
  std::string bytes;
  for (uint64_t i = 0; i < kElementCount; ++i) put<float>(bytes, static_cast<float>(i) * scale);
  return bytes;
}

Tensor checked_tensor(const std::string& bytes, uint32_t damage = 0) {
  const Record record{source_from_bytes("input", bytes),   "w", 0, bytes.size(), Crc::crc32,
                      checksum(Crc::crc32, bytes) ^ damage};
  return {"w",
          DType::float32,
          {100, 100},
          {Piece::packed(std::make_shared<Record>(record), Box::whole({100, 100}))}};
}

// The mean, followed by its checksum.
std::string run(const Tensor& a, const Tensor& b, const RunOptions& options, uint64_t chunk_bytes) {
  const ValuePtr value =
      Value::sum_of("w", DType::float32, a.shape(),
                    {{&a, &b}, std::make_shared<Arithmetic>(Arithmetic::uniform(2))});
  Layout layout = Layout::single({.size = value->bytes() + 4,
                                  .ranges = {{0, Elements::whole(value), Crc::crc32c}},
                                  .frame = [&](const OutputFile& file, const Layout& /*all*/) {
                                    Patch patch{value->bytes(), ""};
                                    put<uint32_t>(patch.bytes, file.ranges.front().checksum);
                                    return std::vector{patch};
                                  }});
  std::vector<char> bytes;
  run_engine(layout, [&](const OutputFile& file) { return memory_sink(bytes, file.size); }, options,
             {chunk_bytes});
  return {bytes.begin(), bytes.end()};
}

TEST(Engine, TheBytesDependOnNeitherThreadsNorChunks) {
  std::string expected = ramp(2);
  put<uint32_t>(expected, checksum(Crc::crc32c, expected));
  for (const unsigned threads : {1U, 2U, 9U}) {
    for (const uint64_t chunk_bytes : {4U, 132U, 4096U, 1U << 20U}) {
      EXPECT_EQ(
          run(checked_tensor(ramp(1)), checked_tensor(ramp(3)), {.threads = threads}, chunk_bytes),
          expected);
    }
  }
}

TEST(Engine, AWorkersErrorReachesTheCaller) {
  EXPECT_THAT([] { run(checked_tensor(ramp(1)), checked_tensor(ramp(3), 1), {.threads = 4}, 64); },
              fails(ErrorKind::corrupt, "record 'w'"));
}

TEST(Engine, TheCallerCanStopIt) {
  const Tensor input = checked_tensor(ramp(1));
  EXPECT_THAT([&] { run(input, input, {.should_stop = [] { return true; }}, 64); },
              fails(ErrorKind::interrupted));
}

}  // namespace
}  // namespace ckavg
