#include "engine/summer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/wide_sum.h"

namespace ckavg {
namespace {

// Terms are added in groups of up to this size. A larger group saves passes over the totals, but
// falls out of a core's own cache.
constexpr size_t kGroupBytes = size_t{512} << 10U;

bool is_double(DType dtype) { return component_of(dtype) == DType::float64; }

// The sum of one element, with enough detail to tell an overflow from an infinite input.
struct ElementSum {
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

size_t Summer::Chunk::components() const {
  return volume(box.extent) * (family_of(value.dtype) == Family::complex ? 2 : 1);
}

std::string_view Summer::compute(const Chunk& chunk) {
  const DType dtype = chunk.value.dtype;
  const std::span<char> out = out_.take(volume(chunk.box.extent) * size_of(dtype));
  if (family_of(dtype) == Family::integer) {
    sum_integers(chunk, out);
  } else if (chunk.sum.how->sum_in_float64 || is_double(dtype) ||
             std::ranges::any_of(chunk.sum.from, is_double, &Tensor::dtype)) {
    sum_floating(chunk, wide_, out);
  } else if (!try_bfloat16_kernels(chunk, out)) {
    sum_floating(chunk, narrow_, out);
  }
  if (chunk.value.is_variance) check_sign(chunk, out);
  return {out.data(), out.size()};
}

void Summer::check_sign(const Chunk& chunk, std::span<const char> out) {
  const std::span<double> means = terms_.take<double>(chunk.components());
  decode(chunk.value.dtype, out.data(), means);
  if (std::ranges::any_of(means, [](double mean) { return mean < 0; })) {
    findings_.add(Findings::Kind::negative, chunk.value);
  }
}

const char* Summer::read(const Chunk& chunk, size_t term) {
  return reader_.read(*chunk.sum.from[term], chunk.box, chunk.order).data();
}

// Offers the verifier the terms whose stored bytes go to the kernel as they are.
template <typename Number>
Verifier::Claim Summer::claim_terms(const Chunk& chunk) {
  if (reader_.verifier() == nullptr) return {};
  const auto& [from, how] = chunk.sum;
  parts_.assign(from.size(), {});
  for (size_t term = 0; term < from.size(); ++term) {
    if (how->includes(term) && FloatingSum<Number>::is_direct(component_of(from[term]->dtype()))) {
      parts_[term] = find_packed(*from[term], chunk.box, chunk.order);
    }
  }
  return reader_.verifier()->claim(parts_);
}

// Returns false if a result is NaN or beyond the range of the value's dtype.
template <typename Number>
bool Summer::sum_and_divide(const Chunk& chunk, FloatingSum<Number>& adder,
                            std::span<Number> totals, std::span<char> out) {
  const auto& [from, how] = chunk.sum;
  const Verifier::Claim claim = claim_terms<Number>(chunk);
  const std::span<char> overlay = overlay_.take(claim.overlay_size);
  std::ranges::fill(overlay, 0);
  const auto read_term = [&](size_t term, Buffer& buffer) -> Term<Number> {
    const auto factor = static_cast<Number>(how->factors[term]);
    const std::optional<uint64_t> place =
        claim.group != nullptr ? claim.places[term] : std::nullopt;
    if (!place) return {reader_.read(*from[term], chunk.box, chunk.order, buffer).data(), factor};
    const auto [record, offset, size] = parts_[term];
    const std::span<char> bytes = buffer.take(size);
    record->source->read(record->offset + offset, bytes);
    return {bytes.data(), factor, &overlay[*place]};
  };

  bool is_empty = true;
  std::vector<Term<Number>> group;
  for (size_t term = 0; term < from.size();) {
    // A kernel takes terms of one dtype, so a group also ends where the dtype changes.
    const DType stored = component_of(from[term]->dtype());
    const size_t most =
        std::clamp<size_t>(kGroupBytes / (totals.size() * size_of(stored)), 1, group_.size());
    for (group.clear(); term < from.size() && group.size() < most; ++term) {
      if (component_of(from[term]->dtype()) != stored) break;
      if (how->includes(term)) group.push_back(read_term(term, group_.at(group.size())));
    }
    if (!group.empty()) adder.add(totals, group, stored, std::exchange(is_empty, false));
  }
  if (claim.group != nullptr) reader_.verifier()->settle(claim, {overlay.data(), overlay.size()});
  if (is_empty) std::ranges::fill(totals, Number{0});  // The buffer still holds an earlier chunk.
  return adder.divide(totals, how->divisor, component_of(chunk.value.dtype), out.data());
}

// Returns false if the chunk is not all bfloat16, or has elements that must be recomputed.
bool Summer::try_bfloat16_kernels(const Chunk& chunk, std::span<char> out) {
  const auto is_bfloat16 = [](DType dtype) { return dtype == DType::bfloat16; };
  return is_bfloat16(chunk.value.dtype) &&
         std::ranges::all_of(chunk.sum.from, is_bfloat16, &Tensor::dtype) &&
         sum_and_divide(chunk, bfloat16_, totals_.take<float>(chunk.components()), out);
}

template <typename Number>
void Summer::sum_floating(const Chunk& chunk, FloatingSum<Number>& adder, std::span<char> out) {
  const std::span<Number> totals = totals_.take<Number>(chunk.components());
  if (sum_and_divide(chunk, adder, totals, out)) return;

  const auto divisor = static_cast<Number>(chunk.sum.how->divisor);
  const Number limit = FloatingSum<Number>::limit(component_of(chunk.value.dtype));
  std::vector<size_t> suspects;
  for (size_t i = 0; i < totals.size(); ++i) {
    if (!(std::abs(totals[i] / divisor) <= limit)) suspects.push_back(i);
  }
  recompute(chunk, suspects, out);
}

// Reads the chunk again for the elements that came out too large or NaN. The second pass tells an
// overflow of the sum from a bad input, and gives each NaN the same bits on every machine.
void Summer::recompute(const Chunk& chunk, std::span<const size_t> suspects, std::span<char> out) {
  const Value& value = chunk.value;
  const Arithmetic& how = *chunk.sum.how;
  std::vector<ElementSum> sums(suspects.size());
  const std::span<double> numbers = terms_.take<double>(chunk.components());
  for (size_t term = 0; term < chunk.sum.from.size(); ++term) {
    if (!how.includes(term)) continue;
    const Tensor& source = *chunk.sum.from[term];
    decode(component_of(source.dtype()), read(chunk, term), numbers);
    for (size_t i = 0; i < suspects.size(); ++i)
      sums[i].add(numbers[suspects[i]], how.factors[term]);
    if (std::ranges::any_of(suspects, [&](size_t i) { return std::isnan(numbers[i]); })) {
      findings_.add(Findings::Kind::not_a_number, value,
                    source.first_piece().record->source->label());
    }
  }

  const DType dtype = component_of(value.dtype);
  const double limit = largest_finite(dtype);
  bool clamped = false;
  bool partly_infinite = false;
  for (size_t i = 0; i < suspects.size(); ++i) {
    const ElementSum& sum = sums[i];
    const bool shared = sum.all_equal && how.sums_to_one;
    const auto mean_over = [&](double by) {
      return shared ? sum.first / by : sum.total.over(how.divisor * by);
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

void Summer::sum_integers(const Chunk& chunk, std::span<char> out) {
  const auto& [from, how] = chunk.sum;
  const std::span<Int128> totals = totals_.take<Int128>(chunk.components());
  const std::span<Int128> numbers = terms_.take<Int128>(totals.size());
  std::ranges::fill(totals, 0);
  for (size_t term = 0; term < from.size(); ++term) {
    if (!how->includes(term)) continue;
    decode(from[term]->dtype(), read(chunk, term), numbers);
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += numbers[i] * how->integer_factors[term];
  }
  for (Int128& total : totals) total /= how->integer_divisor;
  if (!encode(chunk.value.dtype, std::span<const Int128>(totals), out.data())) {
    findings_.add(Findings::Kind::clamped, chunk.value);
  }
}

}  // namespace ckavg
