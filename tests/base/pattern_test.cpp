// The expected results are those of Python's re module, except where a comment says otherwise.

#include "base/pattern.h"

#include "testing.h"

namespace ckavg {
namespace {

using testing::ElementsAre;
using testing::Optional;

TEST(Pattern, MatchNeedsTheWholeText) {
  EXPECT_THAT(Pattern(R"(step_(\d+)(_ema)?)").match("step_12"), Optional(ElementsAre("12", "")));
  EXPECT_FALSE(Pattern(R"(step_(\d+))").match("step_12.pt"));
  EXPECT_TRUE(Pattern("a|ab").match("ab"));
  EXPECT_TRUE(Pattern("").match(""));
}

TEST(Pattern, ReadsPythonsSyntax) {
  const Pattern own_attention(R"((?<!cross_attn)\.q_proj)");
  EXPECT_TRUE(own_attention.occurs_in("layer.self_attn.q_proj"));
  EXPECT_FALSE(own_attention.occurs_in("layer.cross_attn.q_proj"));
  EXPECT_THAT(Pattern(R"((?i)STEP(?P<n>\d))").match("step7"), Optional(ElementsAre("7")));
  EXPECT_TRUE(Pattern(R"(\u0041\x42)").match("AB"));
}

TEST(Pattern, MatchesBytesThatAreNotUtf8) {
  EXPECT_TRUE(
      Pattern("a.b").match("a\xff"
                           "b"));
}

TEST(Pattern, FindsEmptyMatchesOnce) {
  EXPECT_THAT(Pattern(R"((\d*))").find_all("a12"),
              ElementsAre(ElementsAre(""), ElementsAre("12"), ElementsAre("")));
  EXPECT_EQ(Pattern("^").replace("fc.weight", "model."), "model.fc.weight");
  EXPECT_EQ(Pattern("x*").replace("axb", "-"), "-a--b-");
}

// The dollar signs are ECMAScript's.
TEST(Pattern, FillsInTheGroupsOfAReplacement) {
  const Pattern layer(R"(h\.(\d+)(x)?)");
  EXPECT_EQ(layer.replace("h.3.w h.4.b", R"(layers.\1)"), "layers.3.w layers.4.b");
  EXPECT_EQ(layer.replace("h.3", "$1$2$9|$&|$$|$x|$"), "3|h.3|$|$x|$");
  EXPECT_EQ(Pattern("b").replace("abc", "$'$`"), "acac");
}

TEST(Pattern, RefusesWhatItCannotMatch) {
  EXPECT_THAT([] { Pattern("(a"); }, fails(ErrorKind::usage, "'(a' is not a regular expression"));
  EXPECT_THAT([] { (void)Pattern("(a+)+$").occurs_in(std::string(60, 'a') + '!'); },
              fails(ErrorKind::unsupported, "10 million steps"));
  EXPECT_THAT([] { (void)Pattern("a").occurs_in(std::string(5000, 'a')); },
              fails(ErrorKind::unsupported, "4096 bytes"));
}

}  // namespace
}  // namespace ckavg
