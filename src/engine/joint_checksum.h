#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/checksum.h"

namespace ckavg {

/// Checks several records of one size with a single CRC, where a CRC for each record would cost
/// more than summing them does.
///
/// The same range of each record is combined by exclusive-or into an *overlay*, and only the
/// overlay is checksummed. A CRC is linear, so the stored checksums determine what the overlays
/// must give. Each record starts 64 bytes further into the overlay than the one before. Without
/// that offset, the same damage in two records would cancel out.
class JointChecksum {
 public:
  JointChecksum(Crc kind, uint64_t record_size) : kind_(kind), record_size_(record_size) {}

  /// Returns the offset of the new record in each overlay. Add all the records first.
  uint64_t add_record() { return kStagger * records_++; }

  /// Returns the size of the overlay for `size` bytes of each record.
  [[nodiscard]] uint64_t overlay_size(uint64_t size) const {
    return size + ((records_ - 1) * kStagger);
  }

  /// Returns the value to pass to `add` for the overlay of the records' bytes from `offset`. This
  /// is the slow step, and any thread may take it at any time.
  [[nodiscard]] uint32_t share_of(uint64_t offset, std::string_view overlay) const;

  void add(uint32_t share) { sum_of_shares_ ^= share; }

  /// Returns whether the records are intact. `differences[i]` is the exclusive-or of two checksums
  /// of record `i`: the stored one, and that of its bytes with zeros wherever they were overlaid.
  [[nodiscard]] bool matches(std::span<const uint32_t> differences) const;

 private:
  // One cache line, so that every record is aligned within the overlay.
  static constexpr uint64_t kStagger = 64;

  Crc kind_;
  uint64_t record_size_;
  size_t records_ = 0;
  uint32_t sum_of_shares_ = 0;
};

}  // namespace ckavg
