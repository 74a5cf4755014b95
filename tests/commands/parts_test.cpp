#include "commands/average/parts.h"

#include "testing.h"

namespace ckavg {
namespace {

TEST(Parts, TheLargestGoFirstToWhoeverHasLeast) {
  EXPECT_THAT(share_out({1, 9, 4, 5, 1}, 2), testing::ElementsAre(0, 0, 1, 1, 1));
  EXPECT_THAT(share_out({7}, 3), testing::ElementsAre(0));
}

}  // namespace
}  // namespace ckavg
