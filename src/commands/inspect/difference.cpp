#include "commands/inspect/difference.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <set>

#include "engine/comparison.h"
#include "engine/convert.h"
#include "engine/engine.h"
#include "engine/tensor_reader.h"
#include "formats/open.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "os/parallel.h"
#include "plan/matching.h"
#include "store/read_ahead.h"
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
    // Masks hold -1e4, -1e9 or a dtype's lowest value, which would drown every real weight.
    if (a[i] == b[i] && std::abs(a[i]) >= 1e4) continue;
    const long double change = static_cast<long double>(b[i]) - a[i];
    distance.squared_difference += change * change;
    distance.squared_a += static_cast<long double>(a[i]) * a[i];
    distance.largest = std::max(distance.largest, std::abs(b[i] - a[i]));
  }
  return distance;
}

// A few chunks of one pair. Slices are summed in order, so the result does not depend on threads.
struct Slice {
  size_t pair;
  Box box;
};

std::vector<Slice> slices_of(const std::vector<Pair>& pairs) {
  constexpr uint64_t kSliceElements = uint64_t{1} << 20U;
  std::vector<Slice> slices;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Shape& shape = pairs[i].a->shape();
    const BoxCutter cutter(Box::whole(shape), row_major(shape.size()), kSliceElements);
    for (uint64_t j = 0; j < cutter.count(); ++j) slices.push_back({i, cutter.cut(j).box});
  }
  return slices;
}

class Measurer {
 public:
  explicit Measurer(Verifier& verifier) : reader_(&verifier) {}

  Distance measure(Pair pair, const Box& slice, std::atomic<uint64_t>& done) {
    const AxisOrder order = row_major(slice.extent.size());
    const BoxCutter cutter(slice, order, kChunkBytes / sizeof(double));
    Distance total;
    for (uint64_t i = 0; i < cutter.count(); ++i) {
      const Box box = cutter.cut(i).box;
      total.add(distance_between(read(*pair.a, box, order, a_), read(*pair.b, box, order, b_)));
      done += volume(box.extent) * (size_of(pair.a->dtype()) + size_of(pair.b->dtype()));
    }
    return total;
  }

 private:
  std::span<const double> read(const Tensor& tensor, const Box& box, const AxisOrder& order,
                               Buffer& buffer) {
    const std::span<char> bytes = reader_.read(tensor, box, order);
    const DType component = component_of(tensor.dtype());
    const std::span<double> values = buffer.take<double>(bytes.size() / size_of(component));
    decode(component, bytes.data(), values);
    return values;
  }

  TensorReader reader_;
  Buffer a_;
  Buffer b_;
};

std::vector<Distance> measure_all(const std::vector<Pair>& pairs, const RunOptions& options) {
  Verifier verifier(options.verify);
  uint64_t total = 0;
  for (const Pair& pair : pairs) {
    for (const Tensor* tensor : {pair.a, pair.b}) {
      verifier.expect(*tensor, Box::whole(tensor->shape()));
      total += tensor->bytes();
    }
  }
  const unsigned threads = thread_count(options.threads);
  std::deque<Measurer> measurers;
  for (unsigned i = 0; i < threads; ++i) measurers.emplace_back(verifier);
  const std::vector<Slice> slices = slices_of(pairs);
  const auto spans_of = [&](uint64_t i, std::vector<Span>& spans) {
    const Pair& pair = pairs[slices[i].pair];
    for (const Tensor* tensor : {pair.a, pair.b}) add_spans(*tensor, slices[i].box, spans);
  };
  ReadAhead ahead(slices.size(), spans_of, options.buffer);
  std::vector<Distance> by_slice(slices.size());
  std::atomic<uint64_t> done = 0;
  parallel_for(
      slices.size(), threads,
      [&](uint64_t i, unsigned thread) {
        const auto& [pair, box] = slices[i];
        ahead.run(i, [&] { by_slice[i] = measurers[thread].measure(pairs[pair], box, done); });
      },
      [&] {
        check_interrupt(options);
        if (options.progress) options.progress(done, total);
      });
  finish_verifying(verifier, options);
  std::vector<Distance> distances(pairs.size());
  for (size_t i = 0; i < slices.size(); ++i) distances[slices[i].pair].add(by_slice[i]);
  return distances;
}

}  // namespace

double Distance::relative() const {
  return squared_difference == 0 ? 0
                                 : static_cast<double>(std::sqrt(squared_difference / squared_a));
}

void Distance::add(const Distance& other) {
  squared_difference += other.squared_difference;
  squared_a += other.squared_a;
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
    // A counter of batches would outweigh the weights.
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
