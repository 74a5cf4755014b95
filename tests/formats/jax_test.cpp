// Orbax's folders and Flax's files, as the real libraries wrote them.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kFlaxSamples = {{.fixture = "flax",
                                           .format = "flax",
                                           .suffix = ".msgpack",
                                           .weights = with_donors_counter,
                                           .moment = "opt_state.mu",
                                           .has_checksums = false,
                                           .has_provenance = false}};
INSTANTIATE_TEST_SUITE_P(Flax, EveryFormat, testing::ValuesIn(kFlaxSamples), sample_name);

using JaxFormat = FormatTest;

TEST_F(JaxFormat, WritesTheBytesThatFlaxWritesForTheMean) {
  load("flax");
  average({"flax/1.msgpack", "flax/2.msgpack"}, "average.msgpack");
  EXPECT_EQ(read("average.msgpack"), read("flax/mean.msgpack"));
}

TEST_F(JaxFormat, AveragesOrbaxsStoresWithEachOther) {
  load("orbax");
  load("orbax_plain");
  EXPECT_EQ(weights_in("orbax/2"), model_at(2));
  EXPECT_EQ(weights_in("orbax_plain/2", {}, Scope::weights), model_at(2));
  EXPECT_EQ(average({"orbax/1", "orbax_plain/2"}, "database"), Names());
  EXPECT_EQ(average({"orbax_plain/1", "orbax/2"}, "plain"), Names());
  for (const char* output : {"database", "plain"}) {
    EXPECT_EQ(weights_in(output), with_donors_counter(1.5, 1));
    EXPECT_EQ(tensor_in(output, "opt_state.mu"), moment_at(1, {2}));
  }
  // The optimizer's chunk is copied as it is stored, still compressed.
  EXPECT_EQ(read("plain/opt_state.mu/c/0"), read("orbax_plain/1/opt_state.mu/c/0"));
}

TEST_F(JaxFormat, MarksAnOutputAsFinishedEvenIfItsDonorIsNot) {
  load("orbax");
  erase("orbax/1/commit_success.txt");
  average({"orbax/1", "orbax/2"}, "average", {.drop_optimizer = true});
  EXPECT_NE(read("average/commit_success.txt"), "");
  EXPECT_EQ(names_in("average", Role::optimizer), Names());
}

}  // namespace
}  // namespace ckavg::format_tests
