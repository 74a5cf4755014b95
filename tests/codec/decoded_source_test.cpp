#include "codec/decoded_source.h"

#include <zlib.h>
#include <zstd.h>

#include <atomic>
#include <random>

#include "base/context.h"
#include "os/parallel.h"
#include "testing.h"

namespace ckavg {
namespace {

class CountingSource final : public Source {
 public:
  explicit CountingSource(std::string bytes)
      : Source("stored", bytes.size()), bytes_(std::move(bytes)) {}

  mutable std::atomic<uint64_t> bytes_read = 0;

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    bytes_read += bytes_.copy(out.data(), out.size(), offset);
  }

  std::string bytes_;
};

class Decoding : public testing::TestWithParam<Compression> {
 protected:
  static constexpr size_t kSize = 3'000'001;

  Decoding() : plain(kSize, '\0') {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
    for (char& byte : plain) byte = static_cast<char>(random() % 64);
    std::string packed(2 * kSize, '\0');
    if (GetParam() == Compression::zstd) {
      packed.resize(ZSTD_compress(packed.data(), packed.size(), plain.data(), kSize, 1));
    } else {
      uLongf size = packed.size();
      compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
                reinterpret_cast<const Bytef*>(plain.data()), kSize, 1);
      packed = packed.substr(2, size - 6);  // Without zlib's header and checksum, as in a zip.
    }
    stored = std::make_shared<CountingSource>(packed);
  }

  [[nodiscard]] SourcePtr open(uint64_t size = kSize) const {
    return DecodedSources().open(*whole_record(stored), GetParam(), size);
  }

  void expect_right(const Source& source, uint64_t offset, uint64_t size) const {
    EXPECT_TRUE(source.read(offset, size) == plain.substr(offset, size)) << offset << " " << size;
  }

  std::string plain;
  std::shared_ptr<CountingSource> stored;
};

TEST_P(Decoding, ThreadsThatOvertakeEachOtherDecodeOnlyOnce) {
  constexpr uint64_t kStep = 50'000;
  const SourcePtr source = open();
  parallel_for((kSize / kStep) + 1, 8, [&](uint64_t step, unsigned /*thread*/) {
    expect_right(*source, step * kStep, std::min(kStep, kSize - (step * kStep)));
  });
  EXPECT_EQ(stored->bytes_read, stored->size());
}

TEST_P(Decoding, ReadsInAnyOrderAreRightAndTheirWorkIsBounded) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  for (const uint64_t buffer : {uint64_t{1}, RunOptions::kDefaultBuffer}) {
    const ContextScope scope({.buffer = buffer});
    const SourcePtr first = open();
    const SourcePtr second = open();
    stored->bytes_read = 0;
    for (int read = 0; read < 600; ++read) {
      const uint64_t offset = random() % kSize;
      expect_right(read % 2 == 0 ? *first : *second, offset,
                   std::min<uint64_t>(random() % 300'000, kSize - offset));
    }
    EXPECT_LT(stored->bytes_read, 100 * stored->size());
  }
}

TEST_P(Decoding, AStreamOfAnotherLengthIsDamaged) {
  for (const uint64_t size : {kSize - 1, kSize + 1}) {
    EXPECT_THAT([&] { (void)open(size)->read(0, size); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("does not decompress")));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Decoding, testing::Values(Compression::deflate, Compression::zstd));

}  // namespace
}  // namespace ckavg
