#include "plan/slot_evidence.h"

#include <algorithm>
#include <cmath>

#include "engine/comparison.h"
#include "engine/reduction.h"

namespace ckavg {
namespace {

bool has_negative(Numbers numbers) {
  return std::ranges::any_of(numbers, [](double x) { return x < 0; });
}

double distance_between(Numbers a, Numbers b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(sum);
}

// Returns the first and the last of the `candidates` in each set of weights. A slot's first tensor
// of some shape belongs to a set's first parameter of that shape, and the last to the last, so no
// other candidate needs comparing.
std::vector<size_t> ends_of_each_set(std::span<const Entry> entries,
                                     const std::vector<size_t>& candidates) {
  constexpr size_t kMost = 24;
  const auto set_of = [&](size_t place) {
    const Entry& entry = entries[candidates[place]];
    const std::string key = entry.key();
    return key.empty() ? entry.name.substr(0, entry.name.find_first_of("./")) : key;
  };
  std::vector<size_t> ends;
  for (size_t i = 0; i < candidates.size() && ends.size() < kMost; ++i) {
    if (i == 0 || i + 1 == candidates.size() || set_of(i) != set_of(i - 1) ||
        set_of(i) != set_of(i + 1)) {
      ends.push_back(candidates[i]);
    }
  }
  return ends;
}

}  // namespace

std::optional<SlotEvidence> examine_slot(std::span<const Entry> entries,
                                         const std::vector<size_t>& slot,
                                         const std::map<Shape, std::vector<size_t>>& parameters) {
  constexpr double kNear = 0.5;
  constexpr double kSmall = 0.2;
  const auto is_matrix = [&](size_t i) { return entries[i].tensor()->shape().size() > 1; };
  const auto first_matrix = std::ranges::find_if(slot, is_matrix);
  if (first_matrix == slot.end()) return std::nullopt;

  std::vector<Region> samples;
  for (const size_t i : {*first_matrix, *std::find_if(slot.rbegin(), slot.rend(), is_matrix)}) {
    Counterparts tensors = {entries[i].tensor()};
    for (const size_t other : ends_of_each_set(entries, parameters.at(tensors.front()->shape()))) {
      if (family_of(entries[other].tensor()->dtype()) == family_of(tensors.front()->dtype()))
        tensors.push_back(entries[other].tensor());
    }
    samples.push_back(sample_of(tensors));
  }
  samples.push_back(sample_of({entries[slot.back()].tensor()}));  // Usually a bias.

  SlotEvidence evidence{.is_small = true, .is_second_moment = true};
  reduce_samples(samples, [&](size_t /*region*/, std::span<const Numbers> blocks) {
    const Numbers own = blocks.front();
    const std::span<const Numbers> others = blocks.subspan(1);
    const bool is_signed = has_negative(own);
    if (is_signed) evidence.is_second_moment = false;
    if (others.empty()) return;
    const bool weights_are_signed = std::ranges::any_of(others, has_negative);
    double largest = 0;
    for (const Numbers other : others) {
      largest = std::max(largest, norm_of(other));
      // Second moments that resemble each other, as AMSGrad's do, are still no copy of the weights.
      if ((is_signed || !weights_are_signed) &&
          distance_between(own, other) < kNear * norm_of(other))
        evidence.is_copy = true;
    }
    const bool is_small = norm_of(own) < kSmall * largest;
    if (!is_small) evidence.is_small = false;
    if (!is_trained(own) || !(weights_are_signed || is_small)) evidence.is_second_moment = false;
  });
  return evidence;
}

}  // namespace ckavg
