#include "commands/inspect/difference.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "engine/comparison.h"
#include "engine/reduction.h"
#include "formats/open.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "plan/matching.h"
#include "store/store.h"

namespace ckavg {
namespace {

struct Pair {
  const Tensor* a;
  const Tensor* b;
};

bool are_comparable(const Tensor* a, const Tensor* b) {
  if (a == nullptr || b == nullptr || a->shape() != b->shape()) return false;
  const Family family_a = family_of(a->dtype());
  const Family family_b = family_of(b->dtype());
  return family_a != Family::codes && family_b != Family::codes &&
         (family_a == Family::complex) == (family_b == Family::complex);
}

Distance distance_between(std::span<const double> a, std::span<const double> b) {
  Distance distance;
  for (size_t i = 0; i < a.size(); ++i) {
    if (!std::isfinite(a[i]) || !std::isfinite(b[i])) {
      distance.not_finite += a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])) ? 0U : 1U;
      continue;
    }
    // Skip mask values (-1e4, -1e9 or a dtype's lowest value), which would dominate the norm of A.
    if (a[i] == b[i] && std::abs(a[i]) >= 1e4) continue;
    distance.of_difference.add_difference(b[i], a[i]);
    distance.of_a.add(a[i]);
    distance.largest = std::max(distance.largest, std::abs(b[i] - a[i]));
  }
  return distance;
}

// Returns the distance within each pair. Each pair is cut into slices whose sums are added in a
// fixed order, so the result does not depend on the number of threads.
std::vector<Distance> measure_all(const std::vector<Pair>& pairs, const RunOptions& options) {
  constexpr uint64_t kSliceElements = uint64_t{1} << 20U;
  std::vector<Region> slices;
  std::vector<size_t> owners;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Region whole = Region::whole({pairs[i].a, pairs[i].b});
    const BoxCutter cutter(whole.box, whole.order, kSliceElements);
    for (uint64_t j = 0; j < cutter.count(); ++j) {
      slices.push_back({whole.tensors, cutter.cut(j).box, whole.order});
      owners.push_back(i);
    }
  }
  std::vector<Distance> by_slice(slices.size());
  const auto measure = [&](size_t slice, std::span<const Numbers> both) {
    by_slice[slice].add(distance_between(both[0], both[1]));
  };
  reduce(slices, measure, options);

  std::vector<Distance> distances(pairs.size());
  for (size_t i = 0; i < slices.size(); ++i) distances[owners[i]].add(by_slice[i]);
  return distances;
}

}  // namespace

void Distance::add(const Distance& other) {
  of_difference.add(other.of_difference);
  of_a.add(other.of_a);
  largest = std::max(largest, other.largest);
  not_finite += other.not_finite;
}

Difference compare(const std::filesystem::path& a, const std::filesystem::path& b,
                   const std::vector<std::string>& keys, const RunOptions& options) {
  const StoreScope scope(options);
  const CheckpointPtr first = open_checkpoint(as_input(a));
  const CheckpointPtr second = open_checkpoint(as_input(b));
  const Candidates in_a{first.get(), find_weights(*first, keys).items};
  const Candidates in_b{second.get(), find_weights(*second, keys).items};
  const std::vector<const Entry*> counterparts = look_up(in_a, in_b);

  Difference difference{.only_in_a = unmatched(in_a, counterparts),
                        .only_in_b = unmatched(in_b, look_up(in_b, in_a))};
  std::vector<Pair> pairs;
  std::set<std::string> seen;
  for (size_t i = 0; i < counterparts.size(); ++i) {
    if (counterparts[i] == nullptr || is_uninitialised(in_a.items[i].name)) continue;
    const Entry& entry = first->entries[in_a.items[i].entry];
    const Pair pair{entry.tensor(), counterparts[i]->tensor()};
    if (!are_comparable(pair.a, pair.b)) {
      if (!same_contents(entry, *counterparts[i])) {
        difference.incomparable.push_back(in_a.items[i].name);
      }
    } else if (seen.insert(pair.a->identity() + pair.b->identity()).second) {
      pairs.push_back(pair);
      difference.tensors.push_back({in_a.items[i].name, {}});
    }
  }
  const std::vector<Distance> distances = measure_all(pairs, options);
  for (size_t i = 0; i < pairs.size(); ++i) {
    difference.tensors[i].distance = distances[i];
    // Integer tensors are left out, because a counter of batches would outweigh the weights.
    if (family_of(component_of(pairs[i].a->dtype())) == Family::real) {
      difference.overall.add(distances[i]);
    }
  }
  std::ranges::stable_sort(difference.tensors, std::greater(), [](const Difference::Item& item) {
    return std::pair(item.distance.not_finite, item.distance.relative());
  });
  return difference;
}

}  // namespace ckavg
