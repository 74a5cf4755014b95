#include "plan/invariants.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/tensor_names.h"

namespace ckavg {
namespace {

using Items = std::vector<size_t>;

constexpr uint64_t kLongestUnitVector = uint64_t{1} << 17U;

// Returns an item's tensor in each input, or an empty list unless all are plain arrays of the same
// shape and dtype family.
Counterparts dense_tensors(const MatchedSet& set, size_t item) {
  Counterparts tensors;
  for (const Entry* entry : set.counterparts[item]) {
    const Tensor* tensor = entry->tensor();
    if (tensor == nullptr || tensor->bytes() == 0 || set.quantised.contains(entry)) return {};
    const Tensor* first = tensors.empty() ? tensor : tensors.front();
    const Family family = family_of(tensor->dtype());
    if (tensor->shape() != first->shape() || family != family_of(first->dtype()) ||
        (family != Family::real && family != Family::integer && family != Family::boolean)) {
      return {};
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

bool is_real(const Tensor& tensor) { return family_of(tensor.dtype()) == Family::real; }

bool may_be_unit_vector(const Tensor& tensor) {
  const uint64_t elements = volume(tensor.shape());
  return is_real(tensor) && elements > 1 && elements <= kLongestUnitVector &&
         elements == std::ranges::max(tensor.shape());
}

double rounding_of(const Tensor& tensor) { return size_of(tensor.dtype()) < 4 ? 1e-2 : 1e-5; }

// A one-hot vector has a norm of 1 too, but is excluded because no trainer normalised it.
bool has_unit_length(Numbers numbers, const Tensor& tensor) {
  return std::abs(norm_of(numbers) - 1) < rounding_of(tensor) &&
         std::ranges::count(numbers, 0.0) + 1 < std::ssize(numbers);
}

bool is_binary(Numbers numbers) {
  return std::ranges::all_of(numbers, [](double x) { return x == 0 || x == 1; });
}

// Training leaves no weight at exactly 0. Whole numbers and 8-bit floats have zeros by nature.
bool looks_pruned(Numbers numbers, const Tensor& tensor) {
  const auto zeros = std::ranges::count(numbers, 0.0);
  const auto is_whole = [](double x) { return x == std::trunc(x); };
  return is_real(tensor) && tensor.shape().size() > 1 && size_of(tensor.dtype()) > 1 &&
         zeros >= 8 && 10 * zeros >= std::ssize(numbers) && !std::ranges::all_of(numbers, is_whole);
}

// Returns the numbers of rows and columns of all the donor's matrices. A convolution's kernel
// counts as a matrix with a row for each input channel, or for each output channel.
std::set<uint64_t> sides_of_matrices(const MatchedSet& set, size_t donor) {
  std::set<uint64_t> sides;
  for (const std::vector<const Entry*>& entries : set.counterparts) {
    const Tensor* tensor = entries[donor]->tensor();
    if (tensor == nullptr || tensor->shape().size() < 2 || tensor->bytes() == 0) continue;
    for (const uint64_t side : {tensor->shape()[0], tensor->shape()[1]})
      sides.insert({side, volume(tensor->shape()) / side});
  }
  return sides;
}

// Returns a key that is equal for tensors of the same kind. Layers repeat, so tensors are of one
// kind if their shapes match and their names differ only in digits.
std::string kind_of(std::string name, const Tensor& tensor) {
  std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
  return name + to_string(tensor.shape());
}

}  // namespace

struct Invariants::Suspects {
  Items masks;
  Items unit_vectors;
  Items pruned;
  Items integers;  // Integer tensors with one element.
  bool has_other_weights = false;
};

Invariants::Invariants(size_t donor, std::vector<size_t> oldest_first, const Recipe& recipe)
    : donor_(donor), oldest_first_(std::move(oldest_first)), recipe_(recipe) {}

// Sampling every tensor would cost one request per tensor on a server. So for a large model, only
// the first and last tensor of each kind are sampled, and the others only if one of those two is
// suspect.
Invariants::Suspects Invariants::find_suspects(const MatchedSet& set) const {
  constexpr size_t kSmallModel = 48;
  Suspects suspects;
  const auto own = [&](size_t item) -> const Tensor& {
    return *set.counterparts[item][donor_]->tensor();
  };
  const std::set<uint64_t> sides = sides_of_matrices(set, donor_);
  std::map<std::string, Items> kinds;
  for (size_t i = 0; i < set.items.size(); ++i) {
    if (dense_tensors(set, i).empty() || is_uninitialised(set.items[i].name)) continue;
    // A unit vector or a mask of rows belongs to a matrix, and has the length of one of its sides.
    const Shape& shape = own(i).shape();
    if (shape.size() == 1 && shape[0] > 1 && !sides.empty() && !sides.contains(shape[0]) &&
        !contains(set.items[i].name, "mask")) {
      continue;
    }
    kinds[set.items.size() > kSmallModel ? kind_of(set.items[i].name, own(i)) : set.items[i].name]
        .push_back(i);
  }
  std::set<size_t> suspect;
  const auto sample = [&](const Items& items) {
    std::vector<Region> regions;
    for (const size_t i : items) {
      regions.push_back(may_be_unit_vector(own(i)) ? Region::whole({&own(i)})
                                                   : sample_of({&own(i)}));
    }
    reduce_samples(regions, [&](size_t region, std::span<const Numbers> blocks) {
      const size_t i = items[region];
      // A norm layer starts as ones and a bias as zeros, so a mask has to show both values
      // somewhere. A tensor that has only one value in the donor may still be the first mask of
      // gradual pruning.
      Items* list = nullptr;
      if (is_binary(blocks[0])) {
        list = &suspects.masks;
      } else if (may_be_unit_vector(own(i)) && has_unit_length(blocks[0], own(i))) {
        list = &suspects.unit_vectors;
      } else if (looks_pruned(blocks[0], own(i))) {
        list = &suspects.pruned;
      }
      if (list != &suspects.masks && is_real(own(i))) suspects.has_other_weights = true;
      if (list == nullptr) return;
      list->push_back(i);
      suspect.insert(i);
    });
  };
  Items ends;
  for (const auto& [kind, items] : kinds) {
    if (volume(own(items.front()).shape()) == 1) {
      if (family_of(own(items.front()).dtype()) == Family::integer)
        suspects.integers.push_back(items.front());
      continue;
    }
    ends.push_back(items.front());
    if (items.size() > 1) ends.push_back(items.back());
  }
  sample(ends);
  Items middles;
  for (const auto& [kind, items] : kinds) {
    if (items.size() > 2 && (suspect.contains(items.front()) || suspect.contains(items.back())))
      middles.insert(middles.end(), items.begin() + 1, items.end() - 1);
  }
  sample(middles);
  return suspects;
}

void Invariants::keep(MatchedSet& set, size_t item, std::string_view what) {
  const std::vector<const Entry*>& entries = set.counterparts[item];
  const auto differs = [&](const Entry* entry) { return !same_contents(*entries[donor_], *entry); };
  if (std::ranges::none_of(entries, differs)) return;  // The mean equals every input.
  if (set.kept.insert(entries[donor_]->tensor()->identity()).second)
    kept_[what].push_back(entries[donor_]->name);
}

void Invariants::keep_masks(MatchedSet& set, const Items& items) {
  std::vector<Region> samples;
  for (const size_t i : items) samples.push_back(sample_of(dense_tensors(set, i)));
  Items likely;
  std::vector<Region> regions;
  reduce_samples(samples, [&](size_t region, std::span<const Numbers> blocks) {
    const bool is_asked_for = recipe_.tensors.integers && !is_real(*samples[region].tensors[0]);
    if (is_asked_for || !std::ranges::all_of(blocks, is_binary)) return;
    likely.push_back(items[region]);
    regions.push_back(Region::whole(samples[region].tensors));
  });

  struct Seen {
    bool is_binary = true;
    bool has_both_values = false;
  };
  std::vector<Seen> seen(regions.size());
  const RunOptions& run = recipe_.execution.run;
  reduce(regions,
         [&](size_t region, std::span<const Numbers> blocks) {
           for (const Numbers block : blocks) {
             const auto zeros = std::ranges::count(block, 0.0);
             const auto ones = std::ranges::count(block, 1.0);
             if (zeros + ones < std::ssize(block)) seen[region].is_binary = false;
             if (zeros > 0 && ones > 1) seen[region].has_both_values = true;
           }
         },
         {.threads = run.threads,
          .verify = false,
          .should_stop = run.should_stop,
          .buffer = run.buffer});
  for (size_t i = 0; i < likely.size(); ++i) {
    if (seen[i].is_binary && seen[i].has_both_values)
      keep(set, likely[i], "masks of zeros and ones");
  }
}

void Invariants::keep_unit_vectors(MatchedSet& set, const Items& items) {
  std::vector<Region> regions;
  for (const size_t i : items) regions.push_back(Region::whole(dense_tensors(set, i)));
  Items found;
  reduce_samples(regions, [&](size_t region, std::span<const Numbers> blocks) {
    const Counterparts& tensors = regions[region].tensors;
    std::vector<double> mean(blocks.front().size());
    double rounding = 0;
    for (size_t input = 0; input < blocks.size(); ++input) {
      if (!has_unit_length(blocks[input], *tensors[input])) return;
      rounding = std::max(rounding, rounding_of(*tensors[input]));
      for (size_t i = 0; i < mean.size(); ++i)
        mean[i] += blocks[input][i] / static_cast<double>(blocks.size());
    }
    // In 16 bits, an ordinary bias has a length of 1 by chance now and then. But a bias changes so
    // little that its mean also has a length of 1, whereas the mean of true unit vectors shrinks.
    if (rounding < 1e-3 || norm_of(mean) < 1 - (2 * rounding)) found.push_back(items[region]);
  });
  for (const size_t item : found) keep(set, item, "vectors of length 1");
}

void Invariants::check_pruned(const MatchedSet& set, const Items& items) {
  std::vector<Region> samples;
  for (const size_t i : items) samples.push_back(sample_of(dense_tensors(set, i)));
  reduce_samples(samples, [&](size_t region, std::span<const Numbers> blocks) {
    const Numbers own = blocks[donor_];
    ptrdiff_t filled = 0;
    for (size_t i = 0; i < own.size(); ++i) {
      const auto is_set = [&](const Numbers block) { return block[i] != 0; };
      if (own[i] == 0 && std::ranges::any_of(blocks, is_set)) ++filled;
    }
    if (20 * filled > std::ranges::count(own, 0.0))
      filled_in_.push_back(set.counterparts[items[region]][donor_]->name);
  });
}

void Invariants::check_pointers(const MatchedSet& set, const Items& items) {
  if (oldest_first_.size() < 3 || recipe_.tensors.integers) return;
  std::vector<Region> regions;
  for (const size_t i : items) regions.push_back(Region::whole(dense_tensors(set, i)));
  reduce_samples(regions, [&](size_t region, std::span<const Numbers> blocks) {
    std::vector<double> values;
    for (const size_t input : oldest_first_) values.push_back(blocks[input].front());
    if (!std::ranges::is_sorted(values) && !std::ranges::is_sorted(values, std::greater()))
      pointers_.push_back(set.counterparts[items[region]][donor_]->name);
  });
}

void Invariants::examine(MatchedSet& set, bool averages_integers) {
  if (set.items.empty() || set.counterparts.front().size() == 1) return;
  const Suspects suspects = find_suspects(set);
  // A set with nothing but zeros and ones is data, since it has no weights to mask.
  if (suspects.has_other_weights) keep_masks(set, suspects.masks);
  keep_unit_vectors(set, suspects.unit_vectors);
  check_pruned(set, suspects.pruned);
  if (!averages_integers) return;
  check_pointers(set, suspects.integers);
  for (size_t i = 0; i < set.items.size() && !recipe_.tensors.integers; ++i) {
    const Counterparts tensors = dense_tensors(set, i);
    if (!tensors.empty() && is_generator_state(set.items[i].name, *tensors[donor_]))
      keep(set, i, "states of random generators");
  }
}

Diagnostics Invariants::diagnostics() const {
  Diagnostics found;
  for (const auto& [what, names] : kept_) {
    found.add(Code::kept, "{} are not averaged, since a mean would lose that property: {}", what,
              quote_some(names));
  }
  if (!filled_in_.empty()) {
    found.add(Code::pruning_undone,
              "the donor has pruned weights that other inputs still have, so the average is less "
              "sparse than the donor: {}. Prune the average again",
              quote_some(filled_in_));
  }
  if (!pointers_.empty()) {
    found.add(Code::integers_differ,
              "these integers go up and down within the run, as a pointer into a queue does, so "
              "their mean may mean nothing: {}. To keep the donor's integers, add --integers keep",
              quote_some(pointers_));
  }
  return found;
}

}  // namespace ckavg
