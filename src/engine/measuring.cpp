#include "engine/measuring.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <unordered_set>

#include "base/context.h"
#include "base/overloaded.h"
#include "engine/cutoff_finder.h"
#include "engine/engine.h"
#include "engine/evaluator.h"
#include "os/parallel.h"
#include "store/read_ahead.h"

namespace ckavg {
namespace {

// Changing this would change the order of the sums, and so the last bits of some outputs.
constexpr uint64_t kMeasuredElements = uint64_t{32} << 10U;

Measurement* measurement_of(const Value& value) {
  if (const auto* low_rank = std::get_if<LowRank>(&value.op)) return low_rank->measured.get();
  const auto* merge = std::get_if<Merge>(&value.op);
  return merge != nullptr ? merge->measured.get() : nullptr;
}

std::vector<Elements> operands_of(const Elements& elements) {
  std::vector<Elements> operands;
  const auto add = [&](const ValuePtr& operand) {
    if (operand) operands.push_back({operand, elements.box, elements.order});
  };
  std::visit(Overloaded{[](const Copy&) {}, [](const Sum&) {},
                        [&](const Join& join) {
                          for (Portion& portion : portions_of(join, elements))
                            operands.push_back(std::move(portion.elements));
                        },
                        [&](const LowRank& low_rank) { add(low_rank.base); },
                        [&](const Merge& merge) {
                          add(merge.base);
                          std::ranges::for_each(merge.inputs, add);
                        }},
             elements.value->op);
  return operands;
}

// Calls `visit` for the outermost values within `elements` that have a Measurement.
void for_each_measured(const Elements& elements,
                       const std::function<void(const ValuePtr&)>& visit) {
  if (measurement_of(*elements.value) != nullptr) {
    visit(elements.value);
    return;
  }
  for (const Elements& operand : operands_of(elements)) for_each_measured(operand, visit);
}

// Returns SLERP's multipliers for the tensors x and y, given their inner products. `t` is y's
// share.
Arithmetic slerp_factors(double xx, double xy, double yy, double t) {
  constexpr double kNearlyParallel = 0.9995;
  const double cosine = xx == 0 || yy == 0 ? 0 : xy / std::sqrt(xx) / std::sqrt(yy);
  // A tensor that is not finite has no angle, and is also interpolated linearly.
  if (!(std::abs(cosine) <= kNearlyParallel)) return Arithmetic::weighted({1 - t, t}, false);
  // The last bit of a sine differs between C libraries. Rounding to float32 hides the difference.
  const double angle = std::acos(cosine);
  const auto factor = [&](double share) {
    return static_cast<float>(std::sin(share * angle) / std::sin(angle));
  };
  return Arithmetic::multipliers({factor(1 - t), factor(t)});
}

// Returns Model Stock's interpolation ratio t. For `i <= j`, `products[i * count + j]` is the inner
// product of the changes of inputs i and j from the base.
float model_stock_ratio(std::span<const double> products, size_t count) {
  constexpr double kTiny = 1e-6;
  double total = 0;
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = i + 1; j < count; ++j) {
      const double norms =
          std::sqrt(products[(i * count) + i]) * std::sqrt(products[(j * count) + j]);
      total += products[(i * count) + j] / std::max(norms, kTiny);
    }
  }
  const auto n = static_cast<double>(count);
  const double cosine = total / (n * (n - 1) / 2);
  if (!std::isfinite(cosine)) return 1;
  const double divisor = 1 + ((n - 1) * cosine);
  return std::abs(divisor) < kTiny ? 0 : static_cast<float>(n * cosine / divisor);
}

// Computes the Measurements of values. Each thread needs its own Measurer. Checksums are not
// verified here, but later, when the value is written.
class Measurer {
 public:
  explicit Measurer(uint64_t buffer)
      : kernels_(chosen_kernels()),
        buffer_(buffer),
        factors_(kernels_.merge.panel_width),
        evaluator_(kernels_, factors_, reader_, ignored_),
        merger_(evaluator_.merger()) {}

  void measure_within(const Elements& elements) {
    for_each_measured(elements, [&](const ValuePtr& value) { measure(value); });
  }

  bool are_equal(const ValuePtr& a, const ValuePtr& b) {
    const BoxCutter chunks = chunks_of(*a);
    for (uint64_t i = 0; i < chunks.count(); ++i) {
      check_stop();
      const Box box = chunks.cut(i).box;
      merger_.fill(a, box, scratch_for(0, box));
      merger_.fill(b, box, scratch_for(1, box));
      if (!std::ranges::equal(scratch_for(0, box), scratch_for(1, box))) return false;
    }
    return true;
  }

 private:
  using Changes = std::span<const std::span<float>>;

  void measure(const ValuePtr& value) {
    for (const Elements& operand : operands_of(Elements::whole(value))) measure_within(operand);
    Measurement& measured = *measurement_of(*value);
    const std::scoped_lock lock(measured.mutex);
    if (measured.is_done || volume(value->shape) == 0) return;
    const auto* merge = std::get_if<Merge>(&value->op);
    if (merge == nullptr) {
      measure_norms(value, measured);
    } else if (merge->method == Method::slerp) {
      measure_slerp(value, measured);
    } else if (merge->method == Method::model_stock) {
      measure_angles(value, measured);
    } else {
      if (merge->method == Method::ties) measure_cutoffs(value, measured);
      if (merge->mixing.rescale) measure_rescales(value, measured);
    }
    measured.is_done = true;
  }

  static BoxCutter chunks_of(const Value& value) {
    return {Box::whole(value.shape), row_major(value.shape.size()), kMeasuredElements};
  }

  std::span<float> scratch_for(size_t number, const Box& box) {
    while (buffers_.size() <= number) buffers_.emplace_back();
    return buffers_[number].take<float>(volume(box.extent));
  }

  void for_each_chunk(const ValuePtr& value, const std::function<void(const Box&)>& visit) const {
    const BoxCutter chunks = chunks_of(*value);
    const auto add_spans_of = [&](uint64_t i, std::vector<Span>& spans) {
      add_spans({value, chunks.cut(i).box, row_major(value->shape.size())}, i == 0, spans);
    };
    ReadAhead ahead(chunks.count(), add_spans_of, buffer_);
    for (uint64_t i = 0; i < chunks.count(); ++i) {
      check_stop();
      ahead.run(i, [&] { visit(chunks.cut(i).box); });
    }
  }

  // Calls `visit` for each chunk with every input's change: the input minus the base. The change is
  // an empty span for an input that the merge does not read.
  void for_each_change(const ValuePtr& value,
                       const std::function<void(const Box&, Changes)>& visit) {
    const auto& merge = std::get<Merge>(value->op);
    std::vector<std::span<float>> changes(merge.inputs.size());
    for_each_chunk(value, [&](const Box& box) {
      merger_.fill(merge.base, box, scratch_for(0, box));
      for (size_t i = 0; i < changes.size(); ++i) {
        if (!merge.reads(i)) continue;
        changes[i] = scratch_for(i + 1, box);
        merger_.fill_change(merge, i, box, scratch_for(0, box), changes[i]);
      }
      visit(box, changes);
    });
  }

  double dot(const float* a, const float* b, size_t count) const {
    return count == 1 ? double{*a} * double{*b} : kernels_.merge.dot(a, b, count);
  }

  void measure_norms(const ValuePtr& value, Measurement& measured) {
    const auto& low_rank = std::get<LowRank>(value->op);
    measured.multipliers = FactorCache::read_whole(*low_rank.magnitudes, reader_);
    std::vector<double> squares(measured.multipliers.size());
    for_each_chunk(value, [&](const Box& box) {
      merger_.fill_updated(low_rank, box, scratch_for(0, box));
      for_each_slice(value->shape, box, slice_length(low_rank), squares.size(), scratch_for(0, box),
                     [&](uint64_t slice, std::span<float> part) {
                       squares[slice] += dot(part.data(), part.data(), part.size());
                     });
    });
    for (size_t i = 0; i < squares.size(); ++i)
      measured.multipliers[i] = static_cast<float>(measured.multipliers[i] / std::sqrt(squares[i]));
  }

  void measure_slerp(const ValuePtr& value, Measurement& measured) {
    const auto& merge = std::get<Merge>(value->op);
    double xx = 0;
    double xy = 0;
    double yy = 0;
    for_each_chunk(value, [&](const Box& box) {
      const std::span<float> x = scratch_for(0, box);
      const std::span<float> y = scratch_for(1, box);
      merger_.fill(merge.inputs[0], box, x);
      merger_.fill(merge.inputs[1], box, y);
      xx += dot(x.data(), x.data(), x.size());
      xy += dot(x.data(), y.data(), x.size());
      yy += dot(y.data(), y.data(), x.size());
    });
    const double t = merge.mixing.weights[1] / merge.mixing.divisor();
    measured.as_sum = std::make_shared<Arithmetic>(slerp_factors(xx, xy, yy, t));
  }

  void measure_angles(const ValuePtr& value, Measurement& measured) {
    const auto& merge = std::get<Merge>(value->op);
    const size_t count = merge.inputs.size();
    const uint64_t length =
        merge.mixing.by_row && !value->shape.empty() ? value->shape.back() : volume(value->shape);
    const uint64_t rows = volume(value->shape) / length;
    std::vector<double> products(rows * count * count);
    for_each_change(value, [&](const Box& box, Changes changes) {
      for (size_t i = 0; i < count; ++i) {
        for (size_t j = i; j < count; ++j) {
          if (changes[i].empty() || changes[j].empty()) continue;
          for_each_slice(
              value->shape, box, length, rows, changes[i],
              [&](uint64_t row, std::span<float> part) {
                const float* other = changes[j].data() + (part.data() - changes[i].data());
                products[(((row * count) + i) * count) + j] += dot(part.data(), other, part.size());
              });
        }
      }
    });
    for (uint64_t row = 0; row < rows; ++row)
      measured.multipliers.push_back(
          model_stock_ratio(std::span(products).subspan(row * count * count), count));
    const double share = merge.mixing.scale * measured.multipliers.front();
    if (rows > 1 || !(std::abs(share) < 1e9)) return;
    std::vector<double> factors(count + 1, share / static_cast<double>(count));
    factors.front() = 1 - share;
    measured.as_sum = std::make_shared<Arithmetic>(Arithmetic::weighted(factors, false));
  }

  void measure_cutoffs(const ValuePtr& value, Measurement& measured) {
    const auto& merge = std::get<Merge>(value->op);
    std::map<size_t, CutoffFinder> finders;  // By input.
    for (size_t i = 0; i < merge.inputs.size(); ++i) {
      const double density = merge.mixing.densities[i];
      const auto kept = static_cast<uint64_t>(density * static_cast<double>(volume(value->shape)));
      if (merge.reads(i) && density < 1) finders.emplace(i, std::max<uint64_t>(kept, 1));
    }
    measured.cutoffs.resize(merge.inputs.size());
    if (finders.empty()) return;
    for (const auto count : {&CutoffFinder::count_high_bits, &CutoffFinder::count_low_bits}) {
      for_each_change(value, [&](const Box& /*box*/, Changes changes) {
        for (auto& [i, finder] : finders) (finder.*count)(changes[i]);
      });
    }
    const BoxCutter chunks = chunks_of(*value);
    for (auto& [input, finder] : finders) {
      measured.cutoffs[input] = finder.finish([&, i = input](uint64_t chunk) {
        check_stop();
        const auto [box, start] = chunks.cut(chunk);
        merger_.fill(merge.base, box, scratch_for(0, box));
        merger_.fill_change(merge, i, box, scratch_for(0, box), scratch_for(1, box));
        return CutoffFinder::Chunk{start, scratch_for(1, box)};
      });
    }
  }

  void measure_rescales(const ValuePtr& value, Measurement& measured) {
    constexpr double kTiny = 1e-7;
    const size_t count = std::get<Merge>(value->op).inputs.size();
    std::vector<double> whole(count);
    std::vector<double> kept(count);
    for_each_change(value, [&](const Box& box, Changes changes) {
      for (size_t i = 0; i < count; ++i) {
        if (changes[i].empty()) continue;
        whole[i] += kernels_.merge.sum_of_magnitudes(changes[i].data(), changes[i].size());
        merger_.sparsify(*value, i, box, 1, changes[i]);
        kept[i] += kernels_.merge.sum_of_magnitudes(changes[i].data(), changes[i].size());
      }
    });
    for (size_t i = 0; i < count; ++i) {
      const bool is_tiny = whole[i] < kTiny || kept[i] < kTiny;
      measured.rescales.push_back(is_tiny ? 1 : static_cast<float>(whole[i] / kept[i]));
    }
  }

  const Kernels& kernels_;
  uint64_t buffer_;  // For reading ahead.
  FactorCache factors_;
  TensorReader reader_;
  Findings ignored_;
  Evaluator evaluator_;
  Merger& merger_;
  std::deque<Buffer> buffers_;
};

}  // namespace

void measure_values(std::span<const OutputFile* const> files, const RunOptions& options) {
  std::vector<ValuePtr> values;
  std::unordered_set<const Measurement*> seen;
  for (const OutputFile* file : files) {
    for (const Range& range : file->ranges) {
      const auto* elements = std::get_if<Elements>(&range.content);
      if (elements == nullptr) continue;
      for_each_measured(*elements, [&](const ValuePtr& value) {
        if (seen.insert(measurement_of(*value)).second) values.push_back(value);
      });
    }
  }
  if (values.empty()) return;
  // With the largest first, the threads end at about the same time.
  std::ranges::stable_sort(values, std::greater(),
                           [](const ValuePtr& value) { return volume(value->shape); });
  const unsigned threads = thread_count(options.threads);
  parallel_for(
      values.size(), threads,
      [&](uint64_t i, unsigned /*thread*/) {
        Measurer(options.buffer / threads).measure_within(Elements::whole(values[i]));
      },
      [&] { check_interrupt(options); });
}

bool same_elements(const ValuePtr& a, const ValuePtr& b) {
  if (a == b || a->shape != b->shape) return a == b;
  Measurer measurer(current_context().buffer);
  measurer.measure_within(Elements::whole(a));
  measurer.measure_within(Elements::whole(b));
  return volume(a->shape) == 0 || measurer.are_equal(a, b);
}

}  // namespace ckavg
