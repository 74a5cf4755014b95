#include "store/http/url.h"

#include "store/files.h"
#include "store/hub/hub_api.h"
#include "testing.h"

namespace ckavg {
namespace {

TEST(Url, AParentJoinedAgainIsTheSamePlace) {
  for (const char* text : {"s3://bucket", "s3:/bucket/", "s3://bucket/run/..", "s3://bucket//."}) {
    EXPECT_EQ(place_of(text).native(), "s3://bucket") << text;
  }
  EXPECT_FALSE(is_url("s3"));
  EXPECT_FALSE(is_url("run:/step"));
  EXPECT_THAT([] { store_of("r2://bucket"); }, fails(ErrorKind::unsupported, "AWS_ENDPOINT_URL"));
}

TEST(Url, EncodingIsWhatASignatureNeeds) {
  const std::string key = "a b/epoch=3+é~%";
  EXPECT_EQ(http::percent_encode(key, "/"), "a%20b/epoch%3D3%2B%C3%A9~%25");
  EXPECT_EQ(http::percent_decode(http::percent_encode(key)), key);
  EXPECT_EQ(http::percent_decode("%4%zz%"), "%4%zz%");
}

TEST(Url, AnOriginIsTheSchemeTheHostAndThePort) {
  EXPECT_EQ(http::origin_of("HTTPS://user:pass@Hub.test:8/a@b?c"), "https://hub.test:8");
  EXPECT_EQ(http::origin_of("https://hub.test@other.test/"), "https://other.test");
  EXPECT_EQ(http::origin_of("https://other.test?@hub.test"), "https://other.test");
}

TEST(Url, BothFormsOfTimeAgree) {
  EXPECT_EQ(http::parse_time("Sun, 09 Sep 2001 01:46:40 GMT"), 1'000'000'000);
  EXPECT_EQ(http::parse_time("2001-09-09T01:46:40.987Z"), 1'000'000'000);
  EXPECT_EQ(http::parse_time("2001-09-09T03:46:40.987+02:00"), 1'000'000'000);
  EXPECT_EQ(http::parse_time("2001-09-08T20:16:40-0530"), 1'000'000'000);
  EXPECT_EQ(http::parse_time("soon"), std::nullopt);
}

TEST(Url, SecretsAreHiddenAndTellFilesApart) {
  const auto shown = [](const char* url) { return without_secrets(url).native(); };
  EXPECT_EQ(shown("https://host.test/a.pt"), "https://host.test/a.pt");
  EXPECT_EQ(shown("https://host.test/a.pt?id=1"), "https://signed@host.test/a.pt");
  EXPECT_EQ(shown("https://host.test/a.pt?id=2"), "https://signed-2@host.test/a.pt");
  EXPECT_EQ(shown("https://host.test/a.pt?id=1"), "https://signed@host.test/a.pt");
  EXPECT_EQ(shown("https://signed@host.test/a.pt"), "https://signed@host.test/a.pt");
  EXPECT_EQ(shown("https://me:p@ss@host.test/b@c"), "https://signed@host.test/b@c");
  EXPECT_EQ(shown("local?.pt"), "local?.pt");
}

TEST(Url, TheHubsAddresses) {
  const auto parts = [](const char* url) {
    const hub::Address found = hub::Address::of(url).value();
    return std::vector{found.kind, found.repository, found.revision, found.path};
  };
  using testing::ElementsAre;
  EXPECT_THAT(parts("hf://org/name/"), ElementsAre("models", "org/name", "", ""));
  EXPECT_THAT(parts("hf://org/name@a%2Fb/c/d"), ElementsAre("models", "org/name", "a/b", "c/d"));
  EXPECT_THAT(parts("hf://datasets/org/name@refs/pr/3/x"),
              ElementsAre("datasets", "org/name", "refs/pr/3", "x"));
  EXPECT_EQ(hub::Address::of("hf://org"), std::nullopt);
}

}  // namespace
}  // namespace ckavg
