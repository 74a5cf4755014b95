#include "ckavg/managed_checkpoints.h"

#include <fstream>

#include "testing.h"

namespace ckavg {
namespace {

using testing::ElementsAre;

class Managed : public testing::TestWithParam<bool> {
 protected:
  void append(const std::string& name) {
    std::ofstream(folder / name) << name;
    ring.append(folder / name);
  }

  ScratchFolder folder;
  ManagedCheckpoints ring{2, GetParam()};
};

TEST_P(Managed, TheOldestLeavesAndIsDeletedOnlyWithAutoClear) {
  append("a");
  EXPECT_THAT(ring.get_last_n(2), ElementsAre(folder / "a"));
  append("b");
  append("c");
  EXPECT_THAT(ring.get_last_n(2), ElementsAre(folder / "b", folder / "c"));
  EXPECT_THAT(ring.get_last_n(1), ElementsAre(folder / "c"));
  EXPECT_EQ(exists(folder / "a"), !GetParam());
}

TEST_P(Managed, APathThatIsThereMovesToTheNewestPlace) {
  for (const char* name : {"a", "b", "./a", "a"}) append(name);
  EXPECT_THAT(ring.get_last_n(2), ElementsAre(folder / "b", folder / "a"));
  EXPECT_TRUE(exists(folder / "a") && exists(folder / "b"));
}

TEST_P(Managed, AFileThatIsAlreadyGoneIsNoError) {
  ring.append(folder / "never-written");
  append("a");
  EXPECT_NO_THROW(append("b"));
}

TEST_P(Managed, CountsOutOfRangeAreErrors) {
  EXPECT_THAT([] { return ManagedCheckpoints(0, true); }, fails(ErrorKind::usage));
  for (const int n : {-1, 0, 3}) {
    EXPECT_THAT([&] { return ring.get_last_n(n); }, fails(ErrorKind::usage));
  }
}

INSTANTIATE_TEST_SUITE_P(AutoClear, Managed, testing::Bool());

}  // namespace
}  // namespace ckavg
