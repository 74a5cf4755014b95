#include "engine/verifier.h"

#include <random>

#include "engine/engine.h"
#include "testing.h"

namespace ckavg {
namespace {

// Not a multiple of a vector's width, so that the kernels' scalar tails are used too.
constexpr uint64_t kBytesOfAnInput = 1048;
constexpr size_t kInputCount = 5;

struct FlippedBit {
  size_t input;
  uint64_t bit;
};

struct Summing {
  DType dtype = DType::float32;
  Crc crc = Crc::crc32;
  size_t input_count = kInputCount;
  uint64_t tensor_bytes = kBytesOfAnInput;
  uint64_t chunk_bytes = 512;
  unsigned threads = 1;
  uint64_t unread_bytes = 0;  // At the start of each record, before the tensor.
  std::vector<FlippedBit> damage;
};

Tensor input_of(const Summing& summing, size_t input) {
  std::mt19937 random(static_cast<unsigned>(input));
  std::string bytes(summing.unread_bytes + summing.tensor_bytes, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() % 64);
  const uint32_t stored = checksum(summing.crc, bytes);
  for (const auto& [damaged, bit] : summing.damage) {
    if (damaged == input) bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << (bit % 8)));
  }
  const Record record{source_from_bytes(fmt::format("input{}", input), bytes),
                      "w",
                      0,
                      bytes.size(),
                      summing.crc,
                      stored};
  const Shape shape{summing.tensor_bytes / size_of(summing.dtype)};
  return {"w",
          summing.dtype,
          shape,
          {{std::make_shared<Record>(record), summing.unread_bytes, Box::whole(shape), {1}}}};
}

// Writes the mean twice, so that every byte is offered to the verifier twice.
void sum_inputs(const Summing& summing) {
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < summing.input_count; ++i) inputs.push_back(input_of(summing, i));
  Sum sum{.how = std::make_shared<Arithmetic>(Arithmetic::uniform(inputs.size()))};
  for (const Tensor& input : inputs) sum.from.push_back(&input);
  const ValuePtr value = Value::sum_of("w", summing.dtype, inputs.front().shape(), sum);
  Layout layout = Layout::single(
      {.size = 2 * summing.tensor_bytes,
       .ranges = {{0, Elements::whole(value)}, {summing.tensor_bytes, Elements::whole(value)}}});
  std::vector<char> bytes;
  run_engine(layout, [&](const OutputFile& file) { return memory_sink(bytes, file.size); },
             {.threads = summing.threads}, {summing.chunk_bytes});
}

auto names_input(size_t input) {
  return fails(ErrorKind::corrupt, fmt::format("'input{}' is damaged: record 'w'", input));
}

TEST(Verifier, AFlippedBitInAnyInputIsCaughtAndNamed) {
  constexpr uint64_t kUnread = 24;
  for (size_t input = 0; input < kInputCount; ++input) {
    for (uint64_t bit = input; bit < 8 * (kUnread + kBytesOfAnInput); bit += 37) {
      const Summing summing{.unread_bytes = kUnread, .damage = {{input, bit}}};
      ASSERT_THAT([&] { sum_inputs(summing); }, names_input(input)) << bit;
    }
  }
}

TEST(Verifier, EqualDamageInSeveralInputsDoesNotCancel) {
  for (const Crc crc : {Crc::crc32, Crc::crc32c}) {
    for (unsigned subset = 1; subset < 1U << kInputCount; ++subset) {
      for (const uint64_t bit : {uint64_t{0}, uint64_t{4100}, (8 * kBytesOfAnInput) - 3}) {
        Summing summing{.crc = crc};
        for (size_t input = 0; input < kInputCount; ++input) {
          if (((subset >> input) & 1U) != 0) summing.damage.push_back({input, bit});
        }
        ASSERT_THAT([&] { sum_inputs(summing); }, names_input(summing.damage.front().input));
      }
    }
  }
}

TEST(Verifier, TheVerdictDependsOnNeitherDtypeNorSizesNorThreads) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  const auto pick = [&]<typename Item>(std::initializer_list<Item> items) {
    return items.begin()[random() % items.size()];
  };
  for (int draw = 0; draw < 200; ++draw) {
    Summing summing{.dtype = pick({DType::float32, DType::float64, DType::float16, DType::bfloat16,
                                   DType::complex64, DType::float8_e5m2}),
                    .crc = pick({Crc::crc32, Crc::crc32c}),
                    // The engine sums up to ten inputs at a time, in blocks of 8 KiB.
                    .input_count = pick({2U, 3U, 5U, 10U, 13U, 23U}),
                    .tensor_bytes = pick({8U, 1048U, 8192U, 17'000U}),
                    .chunk_bytes = pick({200U, 600U, 9000U, 1U << 20U}),
                    .threads = pick({1U, 3U}),
                    .unread_bytes = pick({0U, 8U, 1000U})};
    ASSERT_NO_THROW(sum_inputs(summing)) << draw;
    const size_t input = random() % summing.input_count;
    summing.damage = {{input, random() % (8 * (summing.unread_bytes + summing.tensor_bytes))}};
    ASSERT_THAT([&] { sum_inputs(summing); }, names_input(input)) << draw;
  }
}

// The overlay is wrong although the records are intact, as after a fault in one read.
TEST(Verifier, AMismatchThatDoesNotRecurIsStillAnError) {
  Verifier verifier(true);
  std::vector<Tensor> inputs;
  std::vector<RecordPart> parts;
  for (size_t i = 0; i < kInputCount; ++i) {
    const RecordPtr& record = inputs.emplace_back(input_of({}, i)).first_piece().record;
    verifier.expect(record);
    parts.push_back({record.get(), 0, record->size});
  }
  const Verifier::Claim claim = verifier.claim(parts);
  ASSERT_NE(claim.group, nullptr);
  EXPECT_THAT([&] { verifier.settle(claim, 0); }, fails(ErrorKind::io, "Run the command again"));
}

}  // namespace
}  // namespace ckavg
