#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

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

  [[nodiscard]] Crc kind() const { return kind_; }

  /// Returns how much longer an overlay is than the range of each record that it is made of.
  [[nodiscard]] uint64_t overhang() const { return (records_ - 1) * kStagger; }

  /// Adds the checksum of the overlay of `size` bytes of the records, from `offset`.
  void add(uint64_t offset, uint64_t size, uint32_t checksum);

  /// Returns whether the records are intact. `differences[i]` is the exclusive-or of two checksums
  /// of record `i`: the stored one, and that of its bytes with zeros wherever they were overlaid.
  [[nodiscard]] bool matches(std::span<const uint32_t> differences) const;

 private:
  // One cache line, so that every record is aligned within the overlay.
  static constexpr uint64_t kStagger = 64;

  Crc kind_;
  uint64_t record_size_;
  size_t records_ = 0;
  uint32_t sum_of_overlays_ = 0;
};

}  // namespace ckavg
