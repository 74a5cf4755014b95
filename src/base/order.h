#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

namespace ckavg {

/// Returns the indexes below `count`, stably sorted by `key(index)`.
template <typename Key, typename Before = std::less<>>
std::vector<size_t> order_by(size_t count, const Key& key, Before before = {}) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, before, key);
  return order;
}

}  // namespace ckavg
