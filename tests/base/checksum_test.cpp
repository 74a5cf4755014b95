#include "base/checksum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

namespace ckavg {
namespace {

// The check values of the two CRCs' specifications.
constexpr std::string_view kDigits = "123456789";
constexpr std::array<std::pair<Crc, uint32_t>, 2> kChecks = {
    {{Crc::crc32, 0xcbf43926}, {Crc::crc32c, 0xe3069283}}};

TEST(Checksum, PiecesInAnyOrderGiveThePublishedValue) {
  for (const auto& [kind, expected] : kChecks) {
    EXPECT_EQ(checksum(kind, kDigits), expected);
    std::array<std::pair<size_t, size_t>, 4> pieces = {{{0, 1}, {1, 3}, {4, 2}, {6, 3}}};
    do {
      ChecksumLedger ledger(kind, kDigits.size());
      for (const auto& [start, size] : pieces) {
        EXPECT_EQ(ledger.total(), std::nullopt);
        ledger.add(start, kDigits.substr(start, size));
      }
      EXPECT_EQ(ledger.total(), expected);
    } while (std::ranges::next_permutation(pieces).found);
  }
}

// The vector loops have a path for each range of lengths.
TEST(Checksum, EveryLengthAgreesWithDividingBitByBit) {
  for (const auto& [kind, generator] :
       {std::pair(Crc::crc32, 0xedb88320U), {Crc::crc32c, 0x82f63b78U}}) {
    std::string bytes;
    for (uint32_t remainder = ~0U; bytes.size() < 6000;) {
      ASSERT_EQ(checksum(kind, bytes), ~remainder) << bytes.size();
      bytes += static_cast<char>((bytes.size() * 131) ^ (bytes.size() >> 7U));
      remainder ^= static_cast<unsigned char>(bytes.back());
      for (int bit = 0; bit < 8; ++bit) {
        remainder = (remainder >> 1U) ^ ((remainder & 1U) * generator);
      }
    }
  }
}

TEST(Checksum, AnOverlappingPieceLeavesAGap) {
  ChecksumLedger ledger(Crc::crc32, kDigits.size());
  ledger.add(2, kDigits.substr(2, 3));
  ledger.add(4, kDigits.substr(4));
  ledger.add(0, kDigits.substr(0, 3));
  ASSERT_EQ(ledger.gaps().size(), 2);
  for (const auto& [start, size] : ledger.gaps()) ledger.add(start, kDigits.substr(start, size));
  EXPECT_EQ(ledger.total(), kChecks[0].second);
}

}  // namespace
}  // namespace ckavg
