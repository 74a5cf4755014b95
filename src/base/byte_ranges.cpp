#include "base/byte_ranges.h"

#include <algorithm>

namespace ckavg {

void ByteRanges::add(uint64_t offset, uint64_t size) {
  if (size == 0) return;
  uint64_t end = offset + size;
  auto next = ends_.upper_bound(offset);
  if (next != ends_.begin() && std::prev(next)->second >= offset) offset = (--next)->first;
  for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) {
    end = std::max(end, next->second);
  }
  ends_.emplace(offset, end);
}

bool ByteRanges::covers(uint64_t offset, uint64_t size) const {
  const auto next = ends_.upper_bound(offset);
  return size == 0 || (next != ends_.begin() && std::prev(next)->second >= offset + size);
}

std::vector<ByteRanges::Stretch> ByteRanges::split(uint64_t offset, uint64_t size) const {
  std::vector<Stretch> stretches;
  const uint64_t end = offset + size;
  const auto advance_to = [&](uint64_t place, bool is_inside) {
    place = std::min(place, end);
    if (place <= offset) return;
    stretches.push_back({offset, place - offset, is_inside});
    offset = place;
  };
  auto next = ends_.upper_bound(offset);
  if (next != ends_.begin()) --next;
  for (; next != ends_.end() && offset < end; ++next) {
    advance_to(next->first, false);
    advance_to(next->second, true);
  }
  advance_to(end, false);
  return stretches;
}

}  // namespace ckavg
