#include "engine/joint_checksum.h"

namespace ckavg {

// A checksum's exclusive-or with that of as many zeros leaves the part that is linear in the bytes.
// Concatenating with a checksum of 0 then moves that part to its place in a longer range.
void JointChecksum::add(uint64_t offset, uint64_t size, uint32_t checksum) {
  const uint32_t linear = checksum ^ checksum_of_zeros(kind_, size + overhang());
  sum_of_overlays_ ^= concatenate(kind_, linear, 0, record_size_ - offset - size);
}

bool JointChecksum::matches(std::span<const uint32_t> differences) const {
  uint32_t expected = 0;
  for (const uint32_t difference : differences) {
    expected = concatenate(kind_, expected, difference, kStagger);
  }
  return expected == sum_of_overlays_;
}

}  // namespace ckavg
