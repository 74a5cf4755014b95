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

TEST(Json, ReplacingValuesLeavesTheRestAlone) {
  EXPECT_EQ(replace_json_values(R"({"k" : 1.0,"l":["k"],"m":{"k":"x"},"n":{"k":null}} )", "k", "7"),
            R"({"k" : 7,"l":["k"],"m":{"k":7},"n":{"k":null}} )");
}

}  // namespace
}  // namespace ckavg
