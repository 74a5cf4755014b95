#include "store/download_cache.h"

#include <gtest/gtest.h>

namespace ckavg {
namespace {

constexpr size_t kCachePage = size_t{64} << 10U;

// Returns the first `size` bytes of the file, with a dash for each byte that is not cached.
std::string cached_text(const std::weak_ptr<CachedFile>& file, size_t size) {
  std::string text(size, '-');
  file.lock()->read(0, text);
  return text;
}

TEST(DownloadCache, KeepsOnlyTheBytesOfOneVersion) {
  DownloadCache cache(DownloadCache::Keeps::everything, 4 * kCachePage);
  const std::weak_ptr<CachedFile> old = cache.find("s3://b/a", {.size = 6, .tag = "1"});
  old.lock()->store(2, "xy");
  EXPECT_EQ(cached_text(cache.find("s3://b/a", {.size = 6, .tag = "1"}), 6), "--xy--");
  EXPECT_EQ(cached_text(cache.find("s3://b/other", {.size = 6, .tag = "1"}), 6), "------");
  EXPECT_EQ(cached_text(cache.find("s3://b/a", {.size = 6, .tag = "2"}), 6), "------");
  EXPECT_TRUE(old.expired());
  EXPECT_TRUE(cache.find("https://host/untagged", {.size = 6}).expired());
}

TEST(DownloadCache, StaysWithinItsRoomAndReusesWhatIsDropped) {
  DownloadCache cache(DownloadCache::Keeps::everything, 2 * kCachePage);
  const Version version = {.size = 3 * kCachePage, .tag = "1"};
  const std::weak_ptr<CachedFile> first = cache.find("first", version);
  first.lock()->store(0, std::string(3 * kCachePage, 'a'));
  EXPECT_EQ(cached_text(first, 3 * kCachePage),
            std::string(2 * kCachePage, 'a') + std::string(kCachePage, '-'));

  const std::weak_ptr<CachedFile> second = cache.find("second", version);
  second.lock()->store(1, "b");
  EXPECT_EQ(cached_text(second, 3), "---");
  cache.keep_only([](const std::string& url) { return url == "second"; });
  second.lock()->store(1, "b");
  EXPECT_EQ(cached_text(second, 3), "-b-");
}

}  // namespace
}  // namespace ckavg
