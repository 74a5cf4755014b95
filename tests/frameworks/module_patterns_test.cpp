#include "frameworks/module_patterns.h"

#include <random>

#include "testing.h"

namespace ckavg::lora {
namespace {

TEST(ModulePatterns, AKeyMatchesAWholeNameOrAnEndingAfterADot) {
  const ModulePatterns patterns({"^top.q", R"(0\.q)", "1.q", R"(\d\.[kv])", "q$", "a+b"});
  EXPECT_EQ(patterns.find("top.q"), 0);
  EXPECT_EQ(patterns.find("layers.top.q"), 4);
  EXPECT_EQ(patterns.find("layers.0.q"), 1);
  EXPECT_EQ(patterns.find("layers.10.q"), 4);
  EXPECT_EQ(patterns.find("layers.1_q"), 2);
  EXPECT_EQ(patterns.find("layers.0_q"), std::nullopt);
  EXPECT_EQ(patterns.find("layers.7.v"), 3);
  EXPECT_EQ(patterns.find("a+b"), 5);
}

TEST(ModulePatterns, AnExactKeyMatchesOnlyItsName) {
  const ModulePatterns patterns({ModulePatterns::exact_key("a.b[0]")});
  EXPECT_EQ(patterns.find("a.b[0]"), 0);
  EXPECT_EQ(patterns.find("a_b[0]"), std::nullopt);
  EXPECT_EQ(patterns.find("x.a.b[0]"), std::nullopt);
}

// The hash table is only a short cut, so it must give what trying each of PEFT's expressions gives.
TEST(ModulePatterns, AgreeWithTryingEachKeyInTurn) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto text_of = [&](const std::vector<std::string>& pieces, size_t most) {
      std::string text;
      for (size_t i = random() % most; i < most; ++i) text += pieces[random() % pieces.size()];
      return text;
    };
    std::vector<std::string> keys;
    std::vector<Pattern> expressions;
    for (int i = 0; i < 6; ++i) {
      keys.push_back((random() % 4 == 0 ? "^" : "") +
                     text_of({"a", "b", "a", "b", ".", R"(\.)", "a?"}, 4));
      expressions.emplace_back(R"((.*\.)?()" + keys.back() + ")$");
    }
    const ModulePatterns patterns(keys);
    for (int i = 0; i < 20; ++i) {
      const std::string name = text_of({"a", "b", "."}, 6);
      const auto first = std::ranges::find_if(
          expressions, [&](const Pattern& one) { return one.match(name).has_value(); });
      EXPECT_EQ(patterns.find(name).value_or(keys.size()),
                static_cast<size_t>(first - expressions.begin()))
          << name << " among " << testing::PrintToString(keys);
    }
  }
}

}  // namespace
}  // namespace ckavg::lora
