#include "engine/averager.h"

#include <algorithm>
#include <cmath>

#include "engine/wide_sum.h"

namespace ckavg {
namespace {

// Inputs are added in groups of up to this size. A larger one saves passes over the sum, but falls
// out of a core's own cache.
constexpr size_t kGroupBytes = size_t{1280} << 10U;

bool is_double(DType dtype) { return component_of(dtype) == DType::float64; }

size_t component_count(const Elements& chunk) {
  return volume(chunk.box.extent) * (family_of(chunk.value->dtype) == Family::complex ? 2 : 1);
}

// One element's sum, with what tells an overflow from an infinite input.
struct CarefulSum {
  WideSum total;
  double first = 0;
  size_t count = 0;
  size_t infinities = 0;
  bool all_equal = true;

  void add(double value, double factor) {
    if (count++ == 0) first = value;
    total.add(value, factor);
    infinities += std::isinf(value) ? 1U : 0U;
    all_equal = all_equal && value == first;
  }
};

}  // namespace

std::string_view Averager::compute(const Elements& chunk) {
  const Value& value = *chunk.value;
  const uint64_t size = volume(chunk.box.extent) * size_of(value.dtype);
  if (value.join) return compute_joined(chunk);
  if (!value.averaged) return {read(chunk, 0), size};

  arithmetic_ = &usual_;
  if (!value.factors.empty()) {
    own_ = {
        .factors = value.factors, .sums_to_one = false, .sum_in_float64 = usual_.sum_in_float64};
    arithmetic_ = &own_;
  }
  const std::span<char> out = out_.take(size);
  if (family_of(value.dtype) == Family::integer) {
    average_integers(chunk, out);
  } else if (arithmetic_->sum_in_float64 || is_double(value.dtype) ||
             std::ranges::any_of(value.sources, is_double, &Tensor::dtype)) {
    average_floating(chunk, wide_, out);
  } else if (!average_bfloat16(chunk, out)) {
    average_floating(chunk, narrow_, out);
  }
  if (value.is_variance) check_sign(chunk, out);
  return {out.data(), out.size()};
}

std::string_view Averager::compute_joined(const Elements& chunk) {
  const std::vector<Portion> portions = portions_of(chunk);
  if (portions.size() == 1) return compute(portions.front().elements);

  const uint64_t width = size_of(chunk.value->dtype);
  const Shape strides = packed_strides(chunk.box.extent, chunk.order);
  if (joined_.size() == join_depth_) joined_.emplace_back();
  const std::span<char> out = joined_[join_depth_++].take(volume(chunk.box.extent) * width);
  for (const auto& [place, elements] : portions) {
    const std::string_view bytes = compute(elements);
    const uint64_t row_size = place.extent[chunk.order.back()];
    const BoxCutter rows(place, chunk.order, row_size);
    for (uint64_t i = 0; i < rows.count(); ++i) {
      const BoxCutter::Cut row = rows.cut(i);
      uint64_t offset = 0;
      for (const size_t axis : chunk.order) {
        offset += (row.box.origin[axis] - chunk.box.origin[axis]) * strides[axis];
      }
      bytes.copy(&out[offset * width], row_size * width, row.start * width);
    }
  }
  --join_depth_;
  return {out.data(), out.size()};
}

void Averager::check_sign(const Elements& chunk, std::span<const char> out) {
  const std::span<double> means = terms_.take<double>(component_count(chunk));
  decode(chunk.value->dtype, out.data(), means);
  if (std::ranges::any_of(means, [](double mean) { return mean < 0; })) {
    findings_.add(Findings::Kind::negative, *chunk.value);
  }
}

const char* Averager::read(const Elements& chunk, size_t input) {
  return reader_.read(*chunk.value->sources[input], chunk.box, chunk.order).data();
}

template <typename Sum>
bool Averager::sum_and_divide(const Elements& chunk, FloatingSum<Sum>& adder, std::span<Sum> sum,
                              std::span<char> out) {
  const Value& value = *chunk.value;
  bool first = true;
  std::vector<Term<Sum>> terms;
  for (size_t input = 0; input < value.sources.size();) {
    const DType stored = component_of(value.sources[input]->dtype());
    const size_t most =
        std::clamp<size_t>(kGroupBytes / (sum.size() * size_of(stored)), 1, group_.size());
    for (terms.clear(); input < value.sources.size() && terms.size() < most; ++input) {
      const Tensor& source = *value.sources[input];
      if (component_of(source.dtype()) != stored) break;
      if (arithmetic_->factors[input] == 0) continue;  // Or its infinities would turn into NaN.
      terms.push_back({reader_.read(source, chunk.box, chunk.order, group_.at(terms.size())).data(),
                       static_cast<Sum>(arithmetic_->factors[input])});
    }
    if (!terms.empty()) adder.add(sum, terms, stored, std::exchange(first, false));
  }
  return adder.divide(sum, arithmetic_->divisor, component_of(value.dtype), out.data());
}

// False if its kernels do not apply, or if there are elements that need more care.
bool Averager::average_bfloat16(const Elements& chunk, std::span<char> out) {
  const auto is_bfloat16 = [](DType dtype) { return dtype == DType::bfloat16; };
  return is_bfloat16(chunk.value->dtype) &&
         std::ranges::all_of(chunk.value->sources, is_bfloat16, &Tensor::dtype) &&
         sum_and_divide(chunk, bfloat16_, sum_.take<float>(component_count(chunk)), out);
}

template <typename Sum>
void Averager::average_floating(const Elements& chunk, FloatingSum<Sum>& adder,
                                std::span<char> out) {
  const std::span<Sum> sum = sum_.take<Sum>(component_count(chunk));
  if (sum_and_divide(chunk, adder, sum, out)) return;

  const auto divisor = static_cast<Sum>(arithmetic_->divisor);
  const Sum limit = FloatingSum<Sum>::limit(component_of(chunk.value->dtype));
  std::vector<size_t> suspects;
  for (size_t i = 0; i < sum.size(); ++i) {
    if (!(std::abs(sum[i] / divisor) <= limit)) suspects.push_back(i);
  }
  recompute(chunk, suspects, out);
}

// Reads the chunk again for the elements that came out too large or NaN. This tells an overflow of
// the sum from a bad input, and gives each NaN the same bits on every machine.
void Averager::recompute(const Elements& chunk, std::span<const size_t> suspects,
                         std::span<char> out) {
  const Value& value = *chunk.value;
  std::vector<CarefulSum> sums(suspects.size());
  const std::span<double> terms = terms_.take<double>(component_count(chunk));
  for (size_t input = 0; input < value.sources.size(); ++input) {
    if (arithmetic_->factors[input] == 0) continue;
    const Tensor& source = *value.sources[input];
    decode(component_of(source.dtype()), read(chunk, input), terms);
    for (size_t i = 0; i < suspects.size(); ++i) {
      sums[i].add(terms[suspects[i]], arithmetic_->factors[input]);
    }
    if (std::ranges::any_of(suspects, [&](size_t i) { return std::isnan(terms[i]); })) {
      findings_.add(Findings::Kind::not_a_number, value,
                    source.pieces().front().record->source->label());
    }
  }

  const DType dtype = component_of(value.dtype);
  const double limit = largest_finite(dtype);
  bool clamped = false;
  bool partly_infinite = false;
  for (size_t i = 0; i < suspects.size(); ++i) {
    const CarefulSum& sum = sums[i];
    const bool shared = sum.all_equal && arithmetic_->sums_to_one;
    const auto mean_over = [&](double by) {
      return shared ? sum.first / by : sum.total.over(arithmetic_->divisor * by);
    };
    double mean = mean_over(1);
    partly_infinite = partly_infinite || (sum.infinities > 0 && !shared);
    if (std::isnan(mean)) {
      mean = std::numeric_limits<double>::quiet_NaN();
    } else if (std::abs(mean) > limit && (sum.total.is_finite() || !has_infinity(dtype))) {
      // Rounding alone can lift a mean of the largest values a hair above the limit.
      clamped = clamped || std::abs(mean_over(1 + 1e-9)) > limit;
      mean = std::copysign(limit, mean);
    }
    encode(dtype, std::span<const double>(&mean, 1), &out[suspects[i] * size_of(dtype)]);
  }
  if (clamped) findings_.add(Findings::Kind::clamped, value);
  if (partly_infinite) findings_.add(Findings::Kind::partly_infinite, value);
}

void Averager::average_integers(const Elements& chunk, std::span<char> out) {
  const Value& value = *chunk.value;
  const std::span<Int128> sum = sum_.take<Int128>(component_count(chunk));
  const std::span<Int128> terms = terms_.take<Int128>(sum.size());
  std::ranges::fill(sum, 0);
  for (size_t input = 0; input < value.sources.size(); ++input) {
    decode(value.sources[input]->dtype(), read(chunk, input), terms);
    for (size_t i = 0; i < sum.size(); ++i)
      sum[i] += terms[i] * arithmetic_->integer_factors[input];
  }
  for (Int128& element : sum) element /= arithmetic_->integer_divisor;
  if (!encode(value.dtype, std::span<const Int128>(sum), out.data())) {
    findings_.add(Findings::Kind::clamped, value);
  }
}

}  // namespace ckavg
