#include "store/read_ahead.h"

#include <condition_variable>
#include <deque>
#include <random>

#include "base/context.h"
#include "base/fail.h"
#include "os/parallel.h"
#include "testing.h"

namespace ckavg {
namespace {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;

char byte_at(uint64_t offset) { return static_cast<char>(offset % 251); }

class SlowSource final : public Source {
 public:
  explicit SlowSource(uint64_t size, bool is_slow = true) : Source("slow", size) {
    if (is_slow) set_delay(std::chrono::seconds(1));
  }

  std::function<void(uint64_t offset)> before;
  mutable std::atomic<uint64_t> reads = 0;
  mutable std::atomic<uint64_t> bytes = 0;

 private:
  void read_within_bounds(uint64_t offset, std::span<char> out) const override {
    if (before) before(offset);
    ++reads;
    bytes += out.size();
    for (char& byte : out) byte = byte_at(offset++);
  }
};

void expect_right(const Span& span) {
  const std::string found = span.source->read(span.offset, span.size);
  for (uint64_t i = 0; i < span.size; ++i) ASSERT_EQ(found[i], byte_at(span.offset + i));
}

std::vector<std::pair<uint64_t, uint64_t>> joined(const std::vector<Span>& spans) {
  std::vector<std::pair<uint64_t, uint64_t>> reads;
  for (const Span& read : join_spans(spans)) reads.emplace_back(read.offset, read.size);
  return reads;
}

TEST(Fetch, JoinsNeighboursAndSplitsWhatIsLarge) {
  using testing::ElementsAre;
  using testing::Pair;
  const SlowSource slow(100 * kMiB);
  const SlowSource fast(100 * kMiB, false);
  EXPECT_THAT(joined({{&slow, 100, 50}, {&slow, 0, 40}, {&slow, 120, 5}, {&slow, kMiB, 1}}),
              ElementsAre(Pair(0, 150), Pair(kMiB, 1)));
  EXPECT_THAT(joined({{&slow, 1, 9 * kMiB}}),
              ElementsAre(Pair(1, 8 * kMiB), Pair((8 * kMiB) + 1, kMiB)));
  EXPECT_THAT(joined({{&fast, 0, 10}, {&slow, 100 * kMiB, 1}, {&slow, 1, UINT64_MAX}}),
              ElementsAre());
}

TEST(Fetch, GapsAddLittle) {
  const SlowSource source(100 * kMiB);
  std::vector<Span> spans;
  for (uint64_t i = 0; i < 500; ++i) spans.push_back({&source, i * 150 * kKiB, 50 * kKiB});
  EXPECT_LT(total_size(join_spans(spans)), total_size(spans) * 105 / 100);
}

TEST(Fetch, ItsReadsWaitSideBySide) {
  constexpr uint64_t kCount = 20;
  SlowSource source(kCount * kMiB);
  std::mutex mutex;
  std::condition_variable arrived;
  uint64_t waiting = 0;
  source.before = [&](uint64_t /*offset*/) {
    std::unique_lock lock(mutex);
    ++waiting;
    arrived.notify_all();
    EXPECT_TRUE(arrived.wait_for(lock, std::chrono::minutes(1), [&] { return waiting >= kCount; }));
  };
  std::vector<Span> spans;
  for (uint64_t i = 0; i < kCount; ++i) spans.push_back({&source, i * kMiB, 30});
  const Fetch fetch(spans);
  std::ranges::for_each(spans, expect_right);
  EXPECT_EQ(source.reads, kCount);
  expect_right({&source, 10, 100});  // It starts in a block, and goes on past it.
}

TEST(Fetch, AFailureReachesOnlyWhoeverWantsThoseBytes) {
  SlowSource source(2 * kMiB);
  source.before = [](uint64_t offset) {
    if (offset > 0) fail(ErrorKind::io, "broken");
  };
  const Fetch fetch({{&source, 0, 10}, {&source, kMiB, 10}});
  expect_right({&source, 0, 10});
  EXPECT_THAT([&] { expect_right({&source, kMiB, 10}); }, fails(ErrorKind::io, "broken"));
}

TEST(Fetch, GivingUpStopsAReadThatWouldNeverEnd) {
  SlowSource source(kMiB);
  std::atomic<bool> has_started = false;
  source.before = [&](uint64_t /*offset*/) {
    has_started = true;
    has_started.notify_all();
    pause_for(1e6);
  };
  const Fetch fetch({{&source, 0, 10}});
  has_started.wait(false);
  const ContextScope scope({.should_stop = [] { return true; }});
  EXPECT_THAT([&] { expect_right({&source, 0, 10}); }, fails(ErrorKind::interrupted));
}

TEST(ReadAhead, ReadsEachByteOnceInFewReadsAndNeverPassesItsBuffer) {
  constexpr uint64_t kStep = 16 * kKiB;
  constexpr uint64_t kSteps = 256;
  constexpr uint64_t kBuffer = 2 * kMiB;
  std::deque<SlowSource> sources;
  std::atomic<uint64_t> steps_done = 0;
  for (int i = 0; i < 2; ++i) {
    sources.emplace_back(kSteps * kStep).before = [&](uint64_t offset) {
      EXPECT_LE(offset, (steps_done * kStep) + (kBuffer / 2));
    };
  }
  const auto spans_of = [&](uint64_t step, std::vector<Span>& spans) {
    for (const SlowSource& source : sources) spans.push_back({&source, step * kStep, kStep});
  };
  ReadAhead ahead(kSteps, spans_of, kBuffer);
  for (uint64_t step = 0; step < kSteps; ++step) {
    ahead.run(step, [&] {
      for (const SlowSource& source : sources) expect_right({&source, step * kStep, kStep});
      ++steps_done;
    });
  }
  for (const SlowSource& source : sources) {
    EXPECT_EQ(source.bytes, source.size());
    EXPECT_LT(source.reads, kSteps / 4);
  }
}

TEST(ReadAhead, AnyStepsOnAnyThreadsGetTheRightBytes) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  for (int round = 0; round < 30; ++round) {
    const SlowSource slow(kMiB);
    const SlowSource fast(kMiB, false);
    std::vector<std::vector<Span>> steps(random() % 200);
    for (std::vector<Span>& spans : steps) {
      for (uint64_t count = random() % 4; count > 0; --count) {
        spans.push_back({random() % 4 > 0 ? &slow : &fast, random() % (kMiB / 2), random() % 9000});
      }
    }
    const auto spans_of = [&](uint64_t step, std::vector<Span>& spans) { spans = steps[step]; };
    ReadAhead ahead(steps.size(), spans_of, uint64_t{1} << (random() % 22));
    parallel_for(steps.size(), 4, [&](uint64_t step, unsigned /*thread*/) {
      ahead.run(step, [&] { std::ranges::for_each(steps[step], expect_right); });
    });
  }
}

}  // namespace
}  // namespace ckavg
