#include "engine/joint_checksum.h"

namespace ckavg {

// A checksum's exclusive-or with that of as many zeros leaves the part that is linear in the bytes.
// Concatenating with a checksum of 0 then moves that part to its place in a longer range.
uint32_t JointChecksum::share_of(uint64_t offset, std::string_view overlay) const {
  const uint32_t linear = checksum(kind_, overlay) ^ checksum_of_zeros(kind_, overlay.size());
  return concatenate(kind_, linear, 0, overlay_size(record_size_) - offset - overlay.size());
}

bool JointChecksum::matches(std::span<const uint32_t> differences) const {
  uint32_t expected = 0;
  for (const uint32_t difference : differences) {
    expected = concatenate(kind_, expected, difference, kStagger);
  }
  return expected == sum_of_shares_;
}

}  // namespace ckavg
