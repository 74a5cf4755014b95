#include "base/byte_ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace ckavg {
namespace {

TEST(ByteRanges, AgreeWithABitmap) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    ByteRanges ranges;
    std::vector<bool> bitmap(80);
    for (int step = 0; step < 12; ++step) {
      const uint64_t offset = random() % 64;
      const uint64_t size = random() % 9;
      ranges.add(offset, size);
      for (uint64_t i = 0; i < size; ++i) bitmap[offset + i] = true;

      const uint64_t start = random() % 40;
      const uint64_t end = start + (random() % 40);
      std::vector<bool> found;
      for (const ByteRanges::Stretch& stretch : ranges.split(start, end - start)) {
        ASSERT_EQ(stretch.offset, start + found.size());
        ASSERT_TRUE(stretch.size > 0 && (found.empty() || found.back() != stretch.is_inside));
        found.insert(found.end(), stretch.size, stretch.is_inside);
      }
      ASSERT_EQ(found.size(), end - start);
      ASSERT_EQ(ranges.covers(start, end - start), std::ranges::count(found, false) == 0) << seed;
      for (uint64_t i = start; i < end; ++i) ASSERT_EQ(found[i - start], bitmap[i]) << seed;
    }
  }
}

}  // namespace
}  // namespace ckavg
