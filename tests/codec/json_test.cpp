#include "codec/json.h"

#include <nlohmann/json.hpp>

#include "testing.h"

namespace ckavg {
namespace {

TEST(Json, PythonsWordsAreNullOutsideStrings) {
  EXPECT_EQ(parse_json(R"([NaN,-Infinity, "NaN", "a\"NaN\\",Infinity])"),
            Json::parse(R"([null, null, "NaN", "a\"NaN\\", null])"));
}

TEST(Json, Limits) {
  EXPECT_THAT([] { parse_json(R"({"a": {"b": 1, "b": 2}})"); }, fails(ErrorKind::corrupt, "twice"));
  EXPECT_THAT([] { parse_json(std::string(100'000, '[')); },
              fails(ErrorKind::unsupported, "limit"));
}

TEST(Json, AnEditKnowsTheKeysAndLeavesTheRestAlone) {
  const auto spell_keys = [](std::span<const std::string_view> keys, std::string_view value) {
    std::string spelled;
    for (const std::string_view key : keys) spelled += std::string(key) + '/';
    return value == "1.0" ? std::nullopt : std::optional('"' + spelled + '"');
  };
  EXPECT_EQ(edit_json(R"({"k" : 1.0,"l":["k",{"a":2}],"m":{"k":"x:"},"n": null} )", spell_keys),
            R"({"k" : 1.0,"l":["k",{"a":"l//a/"}],"m":{"k":"m/k/"},"n": "n/"} )");
}

}  // namespace
}  // namespace ckavg
