#include "engine/merger.h"

#include <algorithm>
#include <cmath>

namespace ckavg {
namespace {

Term<float> term_of(std::span<const float> numbers, double factor) {
  return {reinterpret_cast<const char*>(numbers.data()), static_cast<float>(factor)};
}

Shape without_first(const Shape& shape, size_t axes) {
  return {shape.begin() + static_cast<ptrdiff_t>(axes), shape.end()};
}

void multiply_slices(const Shape& shape, const Box& box, uint64_t length,
                     const std::vector<float>& multipliers, std::span<float> numbers) {
  for_each_slice(shape, box, length, multipliers.size(), numbers,
                 [&](uint64_t slice, std::span<float> part) {
                   const float multiplier = multipliers[slice];
                   for (float& number : part) number *= multiplier;
                 });
}

// Copies elements from row-major order into another order of the axes.
void reorder(std::span<const float> from, const Shape& extent, const AxisOrder& order,
             std::span<float> to) {
  const Shape strides = packed_strides(extent, row_major(extent.size()));
  Shape index(extent.size());
  uint64_t place = 0;
  for (float& number : to) {
    number = from[place];
    for (size_t level = order.size(); level-- > 0;) {
      const size_t axis = order[level];
      place += strides[axis];
      if (++index[axis] < extent[axis]) break;
      place -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

// The finaliser of SplitMix64. Keys that differ in one bit become unrelated.
uint64_t splitmix64_mix(uint64_t key) {
  key = (key ^ (key >> 30U)) * 0xbf58476d1ce4e5b9U;
  key = (key ^ (key >> 27U)) * 0x94d049bb133111ebU;
  return key ^ (key >> 31U);
}

}  // namespace

uint64_t slice_length(const LowRank& low_rank) {
  return volume(without_first(low_rank.base->shape, low_rank.magnitude_axis + 1));
}

// Lends buffers from the Merger's stack, until the Scratch goes out of scope.
class Merger::Scratch {
 public:
  explicit Scratch(Merger& merger) : merger_(merger), before_(merger.scratch_in_use_) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { merger_.scratch_in_use_ = before_; }

  std::span<float> take(size_t count) {
    if (merger_.scratch_.size() == merger_.scratch_in_use_) merger_.scratch_.emplace_back();
    return merger_.scratch_[merger_.scratch_in_use_++].take<float>(count);
  }

 private:
  Merger& merger_;
  size_t before_;
};

std::string_view Merger::compute(const Elements& chunk) {
  const Value& value = *chunk.value;
  Scratch scratch(*this);
  std::span<float> numbers = scratch.take(volume(chunk.box.extent));
  fill_computed(value, chunk.box, numbers);
  if (!std::ranges::is_sorted(chunk.order)) {
    const std::span<float> reordered = scratch.take(numbers.size());
    reorder(numbers, chunk.box.extent, chunk.order, reordered);
    numbers = reordered;
  }
  if (value.is_variance && std::ranges::any_of(numbers, [](float x) { return x < 0; }))
    findings_.add(Findings::Kind::negative, value);

  const std::span<char> out = out_.take(numbers.size() * size_of(value.dtype));
  const bool fits = value.dtype == DType::bfloat16
                        ? kernels_.to_bfloat16(out.data(), numbers.data(), numbers.size())
                        : adder_.divide(numbers, 1, value.dtype, out.data());
  if (!fits) {
    repair(chunk, numbers);
    encode(value.dtype, std::span<const float>(numbers), out.data());
  }
  return {out.data(), out.size()};
}

// Clamps the numbers that are too large for the dtype, and gives each NaN the same bits on every
// machine. Reads the chunk's source tensors again to find which input has NaN.
void Merger::repair(const Elements& chunk, std::span<float> numbers) {
  const Value& value = *chunk.value;
  const float limit = FloatingSum<float>::limit(value.dtype);
  bool has_nan = false;
  bool is_clamped = false;
  size_t infinities = 0;
  for (float& number : numbers) {
    if (std::isnan(number)) {
      has_nan = true;
      number = std::numeric_limits<float>::quiet_NaN();
    } else if (std::isinf(number) && has_infinity(value.dtype)) {
      ++infinities;
    } else if (std::abs(number) > limit) {
      is_clamped = true;
      number = std::copysign(limit, number);
    }
  }
  if (is_clamped) findings_.add(Findings::Kind::clamped, value);
  if (!has_nan && infinities == 0) return;

  bool is_explained = false;
  bool are_infinities_shared = !has_nan;
  for_each_read(chunk, [&](const Read& read) {
    Scratch scratch(*this);
    const std::span<float> own = scratch.take(volume(read.box.extent));
    decode(read.tensor.dtype(), reader_.read(read.tensor, read.box, read.order).data(), own);
    const auto own_infinities = std::ranges::count_if(own, [](float x) { return std::isinf(x); });
    are_infinities_shared = are_infinities_shared && std::cmp_equal(own_infinities, infinities);
    if (!has_nan || std::ranges::none_of(own, [](float x) { return std::isnan(x); })) return;
    is_explained = true;
    findings_.add(Findings::Kind::not_a_number, value,
                  read.tensor.first_piece().record->source->label());
  });
  if (!is_explained && !are_infinities_shared) findings_.add(Findings::Kind::not_finite, value);
}

void Merger::add(std::span<float> total, std::span<const float> term, double factor,
                 bool is_first) {
  adder_.add(total, std::array{term_of(term, factor)}, DType::float32, is_first);
}

void Merger::fill(const ValuePtr& value, const Box& box, std::span<float> out, const float* less) {
  const bool is_own =
      std::holds_alternative<LowRank>(value->op) || std::holds_alternative<Merge>(value->op);
  if (is_own && value->dtype == DType::float32) {
    fill_computed(*value, box, out);
  } else {
    const std::string_view bytes = evaluate_({value, box, row_major(box.extent.size())});
    if (value->dtype == DType::bfloat16) {
      kernels_.from_bfloat16(out.data(), bytes.data(), less, out.size());
      return;
    }
    adder_.add(out, std::array{Term<float>{bytes.data(), 1}}, value->dtype, true);
  }
  if (less != nullptr) kernels_.subtract(out.data(), less, out.size());
}

void Merger::fill_computed(const Value& value, const Box& box, std::span<float> out) {
  if (const auto* low_rank = std::get_if<LowRank>(&value.op)) {
    fill_updated(*low_rank, box, out);
    if (low_rank->measured)
      multiply_slices(value.shape, box, slice_length(*low_rank), low_rank->measured->multipliers,
                      out);
    return;
  }
  const auto& merge = std::get<Merge>(value.op);
  if (merge.base) {
    fill_merged(value, box, out);
  } else {
    fill_weighted(merge, box, out);
  }
}

void Merger::fill_updated(const LowRank& low_rank, const Box& box, std::span<float> out) {
  fill(low_rank.base, box, out);
  if (!low_rank.has_experts) {
    add_updates(low_rank, 0, box, out);
    return;
  }
  const Box matrix = {without_first(box.origin, 1), without_first(box.extent, 1)};
  const uint64_t size = volume(matrix.extent);
  for (uint64_t i = 0; i < box.extent[0]; ++i)
    add_updates(low_rank, box.origin[0] + i, matrix, out.subspan(i * size, size));
}

// `box` lies within one expert's matrix.
void Merger::add_updates(const LowRank& low_rank, uint64_t expert, const Box& box,
                         std::span<float> out) {
  const Shape columns = without_first(low_rank.base->shape, low_rank.has_experts ? 2 : 1);
  const auto factors = factors_.get(low_rank, expert, volume(columns), reader_);
  const uint64_t rows = box.extent[0];
  Scratch scratch(*this);
  const std::span<float> left = scratch.take(rows * factors->rank);
  auto next = left.begin();
  for (uint64_t row = box.origin[0]; row < box.origin[0] + rows; ++row) {
    for (size_t i = 0; i < low_rank.updates.size(); ++i) {
      const auto& [factor, right, rank, scale] = low_rank.updates[i];
      const float* from = &(
          *factors->lefts[i])[factor.offset + (expert * factor.expert_step) + (row * factor.step)];
      for (uint64_t k = 0; k < rank; ++k)
        *next++ = static_cast<float>(scale * from[k * factor.rank_step]);
    }
  }
  const Product product = {left.data(), factors->panels.data(), rows, factors->rank};
  float* to = out.data();
  for (const auto [start, count] :
       runs_of_box(columns, {without_first(box.origin, 1), without_first(box.extent, 1)})) {
    kernels_.add_product(to, out.size() / rows, product, start, count);
    to += count;
  }
}

// A Merge with no base is a weighted sum, whose weights come from the Measurement for SLERP, and
// otherwise from the Mixing.
void Merger::fill_weighted(const Merge& merge, const Box& box, std::span<float> out) {
  factors_.make_room_for(merge.inputs.size());
  Scratch scratch(*this);
  const std::span<float> input = scratch.take(out.size());
  std::ranges::fill(out, -0.0F);
  for (size_t i = 0; i < merge.inputs.size(); ++i) {
    if (!merge.reads(i)) continue;
    fill(merge.inputs[i], box, input);
    add(out, input,
        merge.measured ? merge.measured->as_sum->share(i)
                       : merge.mixing.weights[i] / merge.mixing.divisor(),
        false);
  }
}

void Merger::fill_change(const Merge& merge, size_t i, const Box& box, std::span<const float> base,
                         std::span<float> out) {
  factors_.make_room_for(merge.inputs.size() + 1);
  fill(merge.inputs[i], box, out, base.data());
}

void Merger::sparsify(const Value& value, size_t i, const Box& box, float factor,
                      std::span<float> change) const {
  const auto& merge = std::get<Merge>(value.op);
  if (merge.mixing.densities[i] >= 1) return;
  float* next = change.data();
  for (auto [start, count] : runs_of_box(value.shape, box)) {
    if (merge.method == Method::ties) {
      const auto [bits, end] = merge.measured->cutoffs[i];
      const uint64_t before = std::clamp(end, start, start + count) - start;
      kernels_.keep_from(next, before, bits, factor);
      kernels_.keep_from(next + before, count - before, bits + 1, factor);
      next += count;
      continue;
    }
    // The kernel counts in 32 bits, so each block of 2^32 elements has a key of its own.
    const auto odds = static_cast<uint32_t>(std::lround(merge.mixing.densities[i] * 0x1p24));
    while (count > 0) {
      const uint64_t block = start >> 32U;
      const uint64_t size = std::min(count, ((block + 1) << 32U) - start);
      const uint64_t key = splitmix64_mix(splitmix64_mix(merge.key) + (block << 32U) + i);
      kernels_.keep_at_random(next, size, {key, static_cast<uint32_t>(start), odds}, factor);
      next += size;
      start += size;
      count -= size;
    }
  }
}

void Merger::fill_merged(const Value& value, const Box& box, std::span<float> out) {
  const auto& merge = std::get<Merge>(value.op);
  const Mixing& mixing = merge.mixing;
  const bool elects = elects_sign(merge.method);
  fill(merge.base, box, out);

  Scratch scratch(*this);
  const std::span<float> total = scratch.take(out.size());
  std::vector<Term<float>> votes;
  std::span<float> change;
  for (size_t i = 0; i < merge.inputs.size(); ++i) {
    if (!merge.reads(i)) continue;
    // Electing a sign needs all the changes at once. A sum takes the changes one at a time.
    if (elects || votes.empty()) change = scratch.take(out.size());
    fill_change(merge, i, box, out, change);
    if (is_sparse(merge.method))
      sparsify(value, i, box, mixing.rescale ? merge.measured->rescales[i] : 1, change);
    if (!elects) add(total, change, mixing.weights[i] / mixing.divisor(), votes.empty());
    votes.push_back(term_of(change, mixing.weights[i]));
  }
  if (votes.empty()) return;
  if (elects) kernels_.elect(total.data(), votes, total.size(), mixing.normalize);
  if (merge.method == Method::model_stock) {
    const std::vector<float>& multipliers = merge.measured->multipliers;
    multiply_slices(value.shape, box, volume(value.shape) / multipliers.size(), multipliers, total);
  }
  add(out, total, mixing.scale, false);
}

}  // namespace ckavg
