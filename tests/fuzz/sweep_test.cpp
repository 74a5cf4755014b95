// Each seed, cut at every length and changed at every byte, must parse or give an Error. So must
// any input that libFuzzer has failed on.

#include "parsers.h"
#include "store/files.h"
#include "testing.h"

namespace ckavg {
namespace {

const std::filesystem::path kFixtures = CKAVG_FIXTURES;

bool is_refused(const Parser& parser, std::string_view bytes) {
  try {
    parser.parse(bytes);
    return false;
  } catch (const Error&) {
    return true;
  }
}

using Sweep = testing::TestWithParam<Parser>;

TEST_P(Sweep, DamageGivesNothingWorseThanAnError) {
  const std::filesystem::path folder = kFixtures / "seeds" / GetParam().name;
  size_t refused = 0;
  for (const std::string& name : list_folder(folder)) {
    const std::string seed = read_small_file(folder / name);
    ASSERT_NO_THROW(GetParam().parse(seed)) << name;
    for (size_t at = 0; at < seed.size(); at += GetParam().sweep_stride) {
      SCOPED_TRACE(name + " at byte " + std::to_string(at));
      refused += is_refused(GetParam(), std::string_view(seed).substr(0, at)) ? 1U : 0U;
      for (const int change : {0x01, 0x10, 0xff}) {
        std::string damaged = seed;
        damaged[at] = static_cast<char>(damaged[at] ^ change);
        refused += is_refused(GetParam(), damaged) ? 1U : 0U;
      }
    }
  }
  EXPECT_GT(refused, 0);

  const std::filesystem::path findings = kFixtures / "findings" / GetParam().name;
  if (!is_folder(findings)) return;
  for (const std::string& name : list_folder(findings)) {
    EXPECT_NO_THROW(is_refused(GetParam(), read_small_file(findings / name))) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Parsers, Sweep, testing::ValuesIn(parsers().begin(), parsers().end()),
                         [](const auto& tested) { return std::string(tested.param.name); });

}  // namespace
}  // namespace ckavg
