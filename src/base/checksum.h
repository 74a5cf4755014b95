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

/// Returns the checksum of `bytes`. To continue a checksum, pass that of the preceding bytes as
/// `before`.
uint32_t checksum(Crc kind, std::string_view bytes, uint32_t before = 0);

/// Returns the checksum of two consecutive byte ranges, given the checksum of each.
uint32_t concatenate(Crc kind, uint32_t first, uint32_t second, uint64_t second_size);

/// Returns the checksum of `size` zero bytes, without a pass over them.
uint32_t checksum_of_zeros(Crc kind, uint64_t size);

/// Returns a hash of `text` as 16 hexadecimal digits. The hash is not cryptographic, so it detects
/// only accidental differences.
std::string digest_of(std::string_view text);

/// Builds the checksum of `size` bytes from ranges that any thread may add, in any order.
class ChecksumLedger {
 public:
  struct Gap {
    uint64_t offset;
    uint64_t size;
  };

  ChecksumLedger(Crc kind, uint64_t size) : kind_(kind), size_(size) {}

  /// Adds a range. A range that overlaps an earlier one is ignored entirely, which may leave a gap.
  void add(uint64_t offset, std::string_view bytes);

  /// Like `add`, for a range whose checksum is already known. Returns false if it is ignored.
  bool add_known(uint64_t offset, uint64_t size, uint32_t checksum);

  /// Returns the checksum of all the bytes, or nullopt while there are gaps.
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
  // Keyed by start offset. Adjacent runs are merged, so there are about as many runs as threads.
  Runs runs_;
};

}  // namespace ckavg
