#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

enum class Crc : uint8_t {
  none,
  crc32,   ///< zip
  crc32c,  ///< TensorFlow
};

/// The checksum of `bytes`, carrying on from that of the bytes before them.
uint32_t checksum(Crc kind, std::string_view bytes, uint32_t before = 0);

/// The checksum of two runs of bytes, one after the other, from their separate checksums.
uint32_t concatenate(Crc kind, uint32_t first, uint32_t second, uint64_t second_size);

/// Sixteen hexadecimal digits that stand for `text`. It tells accidents apart, not forgeries.
std::string digest_of(std::string_view text);

/// Builds the checksum of a run of bytes from pieces that threads see in any order.
class ChecksumLedger {
 public:
  struct Gap {
    uint64_t offset;
    uint64_t size;
  };

  ChecksumLedger(Crc kind, uint64_t size) : kind_(kind), size_(size) {}

  /// Enters a piece. One that overlaps an earlier piece is ignored, and may leave a gap.
  void add(uint64_t offset, std::string_view bytes);

  /// The same for a piece whose checksum is known.
  void add_known(uint64_t offset, uint64_t size, uint32_t checksum);

  /// The checksum of the whole, once there are no gaps.
  [[nodiscard]] std::optional<uint32_t> total() const;

  [[nodiscard]] std::vector<Gap> gaps() const;

 private:
  struct Run {
    uint64_t end;
    uint32_t checksum;
  };
  using Runs = std::map<uint64_t, Run>;

  void merge_with_next(Runs::iterator run);

  Crc kind_;
  uint64_t size_;
  mutable std::mutex mutex_;
  Runs runs_;  // By start. Neighbours are merged, so there are about as many as threads.
};

}  // namespace ckavg
