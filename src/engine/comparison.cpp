#include "engine/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/context.h"
#include "engine/engine.h"
#include "engine/reduction.h"
#include "engine/tensor_reader.h"
#include "store/read_ahead.h"

namespace ckavg {
namespace {

constexpr size_t kSampledTensors = 24;
constexpr uint64_t kSampledElements = 1024;

// docs/diagnostics.md has the measurements behind these thresholds.
constexpr double kFewestElements = 128;  // With fewer, chance alone gives a cosine of 0.3.
constexpr double kLeastCosine = 0.3;
constexpr double kMostGrowth = 4;
constexpr double kFarAway = 0.5;
constexpr double kFarAwayFactor = 10;

AxisOrder stored_order(const Tensor& tensor) {
  const AxisOrder usual = row_major(tensor.shape().size());
  return tensor.has_pieces() ? tensor.first_piece().packing().value_or(usual) : usual;
}

// Sets an element to 0 in every input if the element is not finite in some input, or is huge in all
// inputs, as the fill value of an attention mask is.
void clear_masks(std::span<const Numbers> blocks) {
  for (size_t i = 0; i < blocks.front().size(); ++i) {
    const auto is_finite = [&](const Numbers& block) { return std::abs(block[i]) < 1e100; };
    const auto is_huge = [&](const Numbers& block) { return std::abs(block[i]) >= 1e4; };
    if (std::ranges::all_of(blocks, is_finite) && !std::ranges::all_of(blocks, is_huge)) continue;
    for (const Numbers& block : blocks) block[i] = 0;
  }
}

double dot(const Numbers& a, const Numbers& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

// Sums over the sample, for one input.
struct Sums {
  double squared_difference = 0;  // From the mean of the others.
  double squared_others = 0;
  double squared_size = 0;  // This field and the following cover trained tensors only.
  double squared_step = 0;  // The squared distance to the next input.
  double cosines = 0;       // Each matrix's cosine, times its number of elements.
  double elements = 0;
};

void add_distances(std::span<const Numbers> blocks, std::vector<Sums>& sums) {
  const auto others = static_cast<double>(blocks.size() - 1);
  for (size_t i = 0; i < blocks.front().size(); ++i) {
    double total = 0;
    for (const Numbers& block : blocks) total += block[i] - blocks.front()[i];
    for (size_t input = 0; input < blocks.size(); ++input) {
      // Values are relative to the first input, so that equal inputs have a distance of exactly 0.
      const double own = blocks[input][i] - blocks.front()[i];
      const double mean = (total - own) / others;
      sums[input].squared_difference += (own - mean) * (own - mean);
      sums[input].squared_others += (mean + blocks.front()[i]) * (mean + blocks.front()[i]);
    }
  }
}

void add_similarity(std::span<const Numbers> blocks, size_t reference, std::vector<Sums>& sums) {
  const Numbers& base = blocks[reference];
  std::vector<double> squares;
  for (const Numbers& block : blocks) squares.push_back(dot(block, block));
  for (size_t input = 0; input < blocks.size(); ++input) {
    const Numbers& block = blocks[input];
    const size_t next = (input + 1) % blocks.size();
    sums[input].squared_size += squares[input];
    sums[input].squared_step +=
        std::max(squares[input] + squares[next] - (2 * dot(block, blocks[next])), 0.0);
    // A frozen tensor, such as a pretrained embedding, does not show that the models are related.
    if (std::ranges::equal(block, base) || !is_trained(block) || !is_trained(base)) continue;
    const auto elements = static_cast<double>(block.size());
    sums[input].cosines +=
        elements * dot(block, base) / std::sqrt(squares[input] * squares[reference]);
    sums[input].elements += elements;
  }
}

void find_diverged(const std::vector<Sums>& sums, size_t reference,
                   std::vector<InputDistance>& distances) {
  std::vector<double> sizes;
  std::vector<double> gaps;  // Each input's distance to the nearer of its two neighbours.
  for (size_t input = 0; input < sums.size(); ++input) {
    const Sums& before = sums[(input + sums.size() - 1) % sums.size()];
    sizes.push_back(std::sqrt(sums[input].squared_size));
    gaps.push_back(std::sqrt(std::min(sums[input].squared_step, before.squared_step)));
  }
  const bool is_odd_one_out = std::ranges::any_of(distances, &InputDistance::is_unrelated);
  const double usual_size = median(sizes);
  const double usual_gap = median(gaps);
  for (size_t input = 0; usual_size > 0 && input < sums.size(); ++input) {
    const bool is_far =
        gaps[input] > kFarAway * usual_size && gaps[input] > kFarAwayFactor * usual_gap;
    // An input from another initialisation is far away too. Report such an input as unrelated, and
    // not as diverged.
    const bool is_explained =
        distances[input].is_unrelated || (input == reference && is_odd_one_out);
    distances[input].has_diverged =
        sizes[input] > kMostGrowth * usual_size || (is_far && !is_explained);
  }
}

// Returns evenly spread matrices or, for a model without matrices, any floating tensors.
std::vector<const Counterparts*> choose_sample(std::span<const Counterparts> tensors) {
  std::vector<const Counterparts*> matrices;
  std::vector<const Counterparts*> rest;
  for (const Counterparts& counterparts : tensors) {
    const Tensor& tensor = *counterparts.front();
    if (family_of(tensor.dtype()) != Family::real || volume(tensor.shape()) == 0) continue;
    (tensor.shape().size() > 1 ? matrices : rest).push_back(&counterparts);
  }
  const std::vector<const Counterparts*>& all = matrices.empty() ? rest : matrices;
  if (all.size() <= kSampledTensors) return all;
  // The golden ratio spreads the sample without falling in step with the layers, as a fixed stride
  // could.
  std::vector<const Counterparts*> sample;
  for (size_t i = 0; i < kSampledTensors; ++i) {
    const double place = std::fmod(static_cast<double>(i) * 0.6180339887, 1.0);
    sample.push_back(all[static_cast<size_t>(place * static_cast<double>(all.size()))]);
  }
  return sample;
}

}  // namespace

Region sample_of(const Counterparts& tensors) {
  const AxisOrder order = stored_order(*tensors.front());
  const BoxCutter cutter(Box::whole(tensors.front()->shape()), order, kSampledElements);
  // Reaching the middle of a compressed tensor would take half the work of averaging it.
  const bool takes_start = std::ranges::any_of(tensors, &Tensor::is_sequential);
  return {tensors, cutter.cut(takes_start ? 0 : cutter.count() / 2).box, order};
}

double norm_of(Numbers block) { return std::sqrt(dot(block, block)); }

bool is_trained(Numbers block) {
  const auto other = std::ranges::find_if(block, [&](double x) { return x != block.front(); });
  return std::any_of(other, block.end(),
                     [&](double x) { return x != block.front() && x != *other; });
}

bool same_contents(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  const AxisOrder order = stored_order(a);
  const BoxCutter cutter(Box::whole(a.shape()), order, kChunkBytes / size_of(a.dtype()));
  TensorReader reader_a;
  TensorReader reader_b;
  const auto agree = [&](uint64_t chunk) {
    const Box box = cutter.cut(chunk).box;
    return std::ranges::equal(reader_a.read(a, box, order), reader_b.read(b, box, order));
  };
  // Unequal tensors nearly always differ in the first chunk, so compare that chunk before reading
  // ahead.
  bool are_same = cutter.count() == 0 || agree(0);
  if (!are_same || cutter.count() < 2) return are_same;
  const auto spans_of = [&](uint64_t step, std::vector<Span>& spans) {
    for (const Tensor* tensor : {&a, &b}) add_spans(*tensor, cutter.cut(step + 1).box, spans);
  };
  ReadAhead ahead(cutter.count() - 1, spans_of, current_context().buffer);
  for (uint64_t step = 0; are_same && step + 1 < cutter.count(); ++step) {
    ahead.run(step, [&] { are_same = agree(step + 1); });
  }
  return are_same;
}

bool same_contents(const Entry& a, const Entry& b) {
  const auto* opaque_a = std::get_if<Opaque>(&a.data);
  const auto* opaque_b = std::get_if<Opaque>(&b.data);
  if ((opaque_a == nullptr) != (opaque_b == nullptr)) return false;
  if (opaque_a != nullptr && opaque_a->description != opaque_b->description) return false;
  return std::ranges::equal(a.parts(), b.parts(),
                            [](const Tensor& x, const Tensor& y) { return same_contents(x, y); });
}

std::vector<Span> spans_of_small_integer_tensors(std::span<const CheckpointPtr> inputs) {
  std::vector<Span> spans;
  if (inputs.size() < 2 || !Source::any_is_slow()) return spans;
  for (const CheckpointPtr& input : inputs) {
    for (const Entry& entry : input->entries) {
      if (entry.role == Role::optimizer || entry.bytes() > kChunkBytes) continue;
      for (const Tensor& part : entry.parts()) {
        const Family family = family_of(part.dtype());
        // Finding the spans of a lazily opened tensor would open its files.
        if (family == Family::real || family == Family::complex || part.locate) continue;
        add_spans(part, Box::whole(part.shape()), spans);
      }
    }
  }
  return spans;
}

std::vector<InputDistance> measure_distances(std::span<const Counterparts> tensors,
                                             size_t input_count, size_t reference,
                                             bool is_one_run) {
  std::vector<InputDistance> distances(input_count);
  if (input_count < 2) return distances;
  std::vector<Sums> sums(input_count);
  double trained_elements = 0;
  std::vector<Region> samples;
  for (const Counterparts* tensor : choose_sample(tensors)) samples.push_back(sample_of(*tensor));
  reduce_samples(samples, [&](size_t i, std::span<const Numbers> blocks) {
    clear_masks(blocks);
    add_distances(blocks, sums);
    const bool is_vector = samples[i].box.extent.size() < 2;
    if ((is_vector && !is_one_run) || std::ranges::none_of(blocks, is_trained)) return;
    add_similarity(blocks, reference, sums);
    trained_elements += static_cast<double>(blocks.front().size());
  });
  for (size_t input = 0; input < input_count; ++input) {
    const Sums& sum = sums[input];
    InputDistance& measured = distances[input];
    if (sum.squared_others > 0)
      measured.distance = std::sqrt(sum.squared_difference / sum.squared_others);
    if (sum.elements < kFewestElements) continue;
    measured.cosine = sum.cosines / sum.elements;
    measured.is_unrelated = measured.cosine < kLeastCosine;
  }
  if (trained_elements >= kFewestElements) find_diverged(sums, reference, distances);
  return distances;
}

}  // namespace ckavg
