#include "plan/lora_error.h"

#include <algorithm>
#include <cmath>

#include "engine/comparison.h"
#include "engine/reduction.h"
#include "frameworks/tensor_names.h"
#include "plan/adapter.h"

namespace ckavg {
namespace {

// Returns a sample of a factor: the whole rank axis, and a few rows or columns of the other axis.
Region rows_sampled_of(const Counterparts& factor, size_t rank_axis) {
  constexpr uint64_t kMost = 32;
  Region sample = Region::whole(factor);
  for (size_t axis = 0; axis < sample.box.extent.size(); ++axis) {
    const uint64_t size = sample.box.extent[axis];
    if (axis == rank_axis) continue;
    sample.box.extent[axis] = axis < 2 ? std::min(size, kMost) : 1;
    sample.box.origin[axis] = (size - sample.box.extent[axis]) / 2;
  }
  return sample;
}

// Two sums of squares: of the mean of the inputs' updates, and of the difference between that mean
// and the product of the mean factors.
struct Errors {
  double update = 0;
  double error = 0;

  void add(const std::vector<std::vector<double>>& a, std::span<const Numbers> b, uint64_t rank,
           const Arithmetic& weights) {
    const size_t columns = a.front().size() / rank;
    for (size_t row = 0; row < b.front().size() / rank; ++row) {
      for (size_t column = 0; column < columns; ++column) {
        double exact = 0;
        double rough = 0;
        for (size_t k = 0; k < rank; ++k) {
          double mean_a = 0;
          double mean_b = 0;
          for (size_t input = 0; input < weights.factors.size(); ++input) {
            const double x = a[input][(k * columns) + column];
            const double y = b[input][(row * rank) + k];
            exact += weights.share(input) * x * y;
            mean_a += weights.share(input) * x;
            mean_b += weights.share(input) * y;
          }
          rough += mean_a * mean_b;
        }
        update += exact * exact;
        error += (rough - exact) * (rough - exact);
      }
    }
  }
};

// Returns each input's tensor for one of the donor's factors. The list is empty unless the factor
// is averaged, and all the inputs store the factor as plain numbers in one shape.
Counterparts tensors_of(const Entry& factor, const CounterpartsByEntry& counterparts) {
  const auto entries = counterparts.find(&factor);
  if (entries == counterparts.end()) return {};
  Counterparts tensors;
  for (const Entry* entry : *entries->second) {
    const Tensor* tensor = entry->tensor();
    if (tensor == nullptr || tensor->shape() != factor.tensor()->shape() ||
        (family_of(tensor->dtype()) != Family::real &&
         family_of(tensor->dtype()) != Family::integer)) {
      return {};
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

}  // namespace

Diagnostics report_error_of_factors(const Checkpoint& donor, const MatchedSet& set,
                                    const Arithmetic& weights) {
  constexpr size_t kSampledModules = 16;
  constexpr double kTolerated = 0.03;
  Diagnostics found;
  if (std::ranges::none_of(set.items, is_lora_factor, &Weights::Item::name)) return found;
  const CounterpartsByEntry counterparts = set.by_entry(donor);
  std::vector<std::pair<Counterparts, Counterparts>> modules;
  const Adapter adapter(donor);
  for (const LoraModule& module : adapter.modules()) {
    Counterparts a = tensors_of(*module.a, counterparts);
    Counterparts b = tensors_of(*module.b, counterparts);
    if (!a.empty() && !b.empty()) modules.emplace_back(std::move(a), std::move(b));
  }
  if (modules.empty()) {
    found.add(Code::lora_factors,
              "LoRA's factors are averaged one by one, which is not the mean of their products");
    return found;
  }

  std::vector<Region> samples;  // Each module's A, and then its B.
  const size_t count = std::min(modules.size(), kSampledModules);
  for (size_t i = 0; i < count; ++i) {
    const auto& [a, b] = modules[i * modules.size() / count];
    samples.push_back(rows_sampled_of(a, 0));
    samples.push_back(rows_sampled_of(b, 1));
  }
  Errors sums;
  std::vector<std::vector<double>> a;
  reduce_samples(samples, [&](size_t i, std::span<const Numbers> factors) {
    if (i % 2 == 1) {
      sums.add(a, factors, samples[i].box.extent[1], weights);
      return;
    }
    a.clear();
    for (const Numbers& factor : factors) a.emplace_back(factor.begin(), factor.end());
  });
  const double error = sums.error == 0 ? 0 : std::sqrt(sums.error / sums.update);
  found.add(
      error <= kTolerated ? Code::lora_error : Code::lora_factors,
      "LoRA's factors are averaged one by one, so the update is {:.2f}% off the mean of their "
      "products. --lora exact has no such error, at a higher rank",
      100 * error);
  return found;
}

}  // namespace ckavg
