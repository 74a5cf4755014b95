// Each seed, cut at every length and changed at every byte, must parse or give an Error.

#include "io/input_file.h"
#include "parsers.h"
#include "testing.h"

namespace ckavg {
namespace {

class Sweep : public testing::TestWithParam<Parser> {
 protected:
  static bool is_refused(std::string_view bytes) {
    try {
      GetParam().parse(bytes);
      return false;
    } catch (const Error&) {
      return true;
    }
  }
};

TEST_P(Sweep, DamageGivesNothingWorseThanAnError) {
  const std::filesystem::path folder =
      std::filesystem::path(CKAVG_FIXTURES) / "seeds" / GetParam().name;
  size_t refused = 0;
  for (const std::string& name : list_folder(folder)) {
    const std::string seed = read_small_file(folder / name);
    ASSERT_NO_THROW(GetParam().parse(seed)) << name;
    for (size_t at = 0; at < seed.size(); ++at) {
      SCOPED_TRACE(name + " at byte " + std::to_string(at));
      refused += is_refused(std::string_view(seed).substr(0, at)) ? 1U : 0U;
      for (const int change : {0x01, 0x10, 0xff}) {
        std::string damaged = seed;
        damaged[at] = static_cast<char>(damaged[at] ^ change);
        refused += is_refused(damaged) ? 1U : 0U;
      }
    }
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Parsers, Sweep, testing::ValuesIn(parsers().begin(), parsers().end()),
                         [](const auto& tested) { return std::string(tested.param.name); });

}  // namespace
}  // namespace ckavg
