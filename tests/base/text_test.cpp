#include "base/text.h"

#include <gtest/gtest.h>

namespace ckavg {
namespace {

TEST(Text, PrintableKeepsLettersAndSpellsTheRest) {
  EXPECT_EQ(printable("naïve 日本 😀"), "naïve 日本 😀");
  EXPECT_EQ(printable("\x1b[2J\n\x7f"), "\\x1b[2J\\x0a\\x7f");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");             // A C1 control.
  EXPECT_EQ(printable("\xe0\x80\x9b"), "\\xe0\\x80\\x9b");    // An overlong escape.
  EXPECT_EQ(printable("\xff \xe6\x97"), "\\xff \\xe6\\x97");  // Not UTF-8, and cut short.
}

TEST(Text, ShellWords) {
  EXPECT_EQ(shell_word("run/a-1.pt"), "run/a-1.pt");
  EXPECT_EQ(shell_word(""), "''");
  EXPECT_EQ(shell_word("it's $(x)"), "'it'\\''s $(x)'");
  EXPECT_EQ(shell_word("a\n'b"), "$'a\\x0a\\'b'");
}

TEST(Text, NumbersMustBeWhole) {
  EXPECT_EQ(parse_integer("-12"), -12);
  EXPECT_EQ(parse_number("+1e-3"), 0.001);
  for (const char* text : {"", "1 ", "1.5", "+-1", "99999999999999999999"}) {
    EXPECT_EQ(parse_integer(text), std::nullopt) << text;
  }
}

TEST(Text, ByteCounts) {
  EXPECT_EQ(byte_count(999), "999 B");
  EXPECT_EQ(byte_count(999'999), "1.0 MB");
  EXPECT_EQ(byte_count(UINT64_MAX), "18.4 EB");
}

}  // namespace
}  // namespace ckavg
