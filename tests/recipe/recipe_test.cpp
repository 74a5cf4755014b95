#include "recipe/recipe.h"

#include <set>

#include "testing.h"

namespace ckavg::recipe_test {
namespace {

// Stored scores and parts are found by these texts. They are the ones that release 4b19b05 made.
TEST(Recipe, TheDigestIsTheReleasedText) {
  EXPECT_EQ(resolve({}).digest("average.pt"), " -1 false  false 0 false / / /");
  const AverageOptions options = {.weighting = "ema:.50",
                                  .keys = {"model", "a b"},
                                  .include = {"^enc"},
                                  .exclude = {"bias", "norm"},
                                  .integers = Integers::keep,
                                  .accumulate_float64 = true,
                                  .dtype = "bf16",
                                  .drop_optimizer = true,
                                  .format = OutputFormat::safetensors,
                                  .align = true,
                                  .renames = {"a=b=c"},
                                  .lora = Lora::exact};
  EXPECT_EQ(resolve(options).digest("average.safetensors"),
            "ema:.50 1 true bf16 true 3 true / model 'a b' / '^enc' / bias norm align exact rename "
            "a=b=c");
}

TEST(Recipe, EachOptionThatChangesTheModelChangesTheDigest) {
  const std::vector<AverageOptions> variants = {{},
                                                {.weighting = "ramp"},
                                                {.keys = {"x"}},
                                                {.include = {"x"}},
                                                {.exclude = {"x"}},
                                                {.integers = Integers::mean},
                                                {.integers = Integers::keep},
                                                {.accumulate_float64 = true},
                                                {.dtype = "float16"},
                                                {.drop_optimizer = true},
                                                {.format = OutputFormat::torch},
                                                {.align = true},
                                                {.renames = {"x=y"}},
                                                {.lora = Lora::exact}};
  std::set<std::string> digests;
  for (const AverageOptions& options : variants) digests.insert(resolve(options).digest("out"));
  EXPECT_EQ(digests.size(), variants.size());
  EXPECT_EQ(resolve({.overwrite = true, .dry_run = true, .run = {.threads = 3}}).digest("out"),
            resolve({}).digest("out"));
}

TEST(Recipe, APairThatDoesNotWorkIsRefusedByName) {
  const auto refuses = [](const AverageOptions& options, const OptionNames& context,
                          const std::string& said) {
    EXPECT_THAT([&] { resolve(options, context); }, fails(ErrorKind::usage, said));
  };
  refuses({.weights = {1, 2}, .weighting = "ramp"}, {}, "--weights does not go with --weighting");
  refuses({.selection = {.last = 2}, .weights = {1, 2}}, {},
          "--weights does not go with a selection");
  refuses({.normalize = false}, {}, "--no-normalize goes with --weights");
  refuses({.weighting = "posthoc:0.1"}, {}, "--weighting posthoc goes with --input-widths");
  refuses({.part = Part()}, {"a ring"}, "--part does not go with a ring");
  refuses({.lora = Lora::exact}, {"a ring", "--running"},
          "--running does not go with --lora exact");
  refuses({.dtype = "float16"}, {"a ring", "--running"}, "--dtype of 16 bits");
  EXPECT_TRUE(resolve({.dtype = "float64"}, {"a ring", "--running"}).warnings.empty());
}

TEST(Recipe, AnOptionWithNoEffectGivesAWarning) {
  const Diagnostics warnings =
      resolve({.drop_optimizer = true}, {"a search", "--keep-optimizer"}).warnings;
  EXPECT_THAT(std::vector(warnings.begin(), warnings.end()),
              testing::ElementsAre(testing::Field(&Diagnostic::code, "no-effect")));
}

// A misspelt name in a rule would never match, and so would let its pair through.
TEST(Recipe, RulesNameOnlyDeclaredOptions) {
  std::set<std::string_view> declared;
  for (const auto& [name, rules] : option_declarations())
    EXPECT_TRUE(declared.insert(name).second) << name;
  for (const auto& [name, rules] : option_declarations()) {
    for (const CombinationRule& rule : rules) {
      for (const std::string_view other : rule.others)
        EXPECT_TRUE(declared.contains(other)) << name << ": " << other;
    }
  }
  EXPECT_THROW(check_combinations({"--undeclared"}), std::logic_error);
}

}  // namespace
}  // namespace ckavg::recipe_test
