#include "engine/summer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/wide_sum.h"

namespace ckavg {
namespace {

// Terms are added in groups of up to this size. A larger group saves passes over the totals, but
// falls out of a core's own cache.
constexpr size_t kGroupBytes = size_t{1280} << 10U;

// An overlay is made and checksummed in blocks of this size, which stay in the first-level cache.
constexpr size_t kOverlayBlock = size_t{8} << 10U;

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

// Offers the verifier those of `terms` whose stored bytes can go to the kernel as they are.
Verifier::Claim Summer::claim(const Chunk& chunk, std::span<const size_t> terms) {
  if (reader_.verifier() == nullptr) return {};
  parts_.clear();
  for (const size_t term : terms) {
    parts_.push_back(find_packed(*chunk.sum.from[term], chunk.box, chunk.order));
  }
  return reader_.verifier()->claim(parts_);
}

// Reads `terms` into the group's buffers. A term that has a place in the claim's overlay is read to
// that place in its buffer, with zeros on both sides. The overlay is then simply the exclusive-or
// of those buffers.
template <typename Number>
std::vector<Term<Number>> Summer::read_group(const Chunk& chunk, std::span<const size_t> terms,
                                             const Verifier::Claim& joint) {
  std::vector<Term<Number>> group;
  group.reserve(terms.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    const auto factor = static_cast<Number>(chunk.sum.how->factors[terms[i]]);
    const std::optional<uint64_t> place = joint.place_of(i);
    if (!place) {
      const Tensor& tensor = *chunk.sum.from[terms[i]];
      group.push_back({reader_.read(tensor, chunk.box, chunk.order, group_.at(i)).data(), factor});
      continue;
    }
    const std::span<char> padded = group_.at(i).take(joint.size + joint.overhang);
    std::ranges::fill(padded.first(*place), 0);
    std::ranges::fill(padded.subspan(*place + joint.size), 0);
    const Record& record = *parts_[i].record;
    record.source->read(record.offset + joint.offset, padded.subspan(*place, joint.size));
    group.push_back({&padded[*place], factor, padded.data()});
  }
  return group;
}

// Reads some terms of one dtype that the kernels take as it is, adds them to `totals`, and has them
// verified. Returns what `SumKernels::add` returns.
template <typename Number>
bool Summer::add_group(const Chunk& chunk, std::span<const size_t> terms,
                       FloatingSum<Number>& adder, std::span<Number> totals, bool is_first,
                       Byproducts<Number> also) {
  const DType stored = component_of(chunk.sum.from[terms.front()]->dtype());
  const Verifier::Claim joint = claim(chunk, terms);
  std::vector<Term<Number>> group = read_group<Number>(chunk, terms, joint);
  if (joint.group == nullptr) return adder.add_directly(totals, group, stored, is_first, also);

  also.overlay = overlay_.take(std::max<size_t>(kOverlayBlock, joint.overhang)).data();
  uint32_t overlay_checksum = 0;
  bool fits = true;
  while (!totals.empty()) {
    const size_t count = std::min(kOverlayBlock / size_of(stored), totals.size());
    const size_t bytes = count * size_of(stored);
    fits = adder.add_directly(totals.first(count), group, stored, is_first, also) && fits;
    overlay_checksum = checksum(joint.kind, {also.overlay, bytes}, overlay_checksum);
    totals = totals.subspan(count);
    if (also.quotient != nullptr) also.quotient += bytes;
    for (Term<Number>& term : group) {
      term.elements += bytes;
      if (term.overlaid != nullptr) term.overlaid += bytes;
    }
  }
  overlay_bytes<Number>(group, 0, joint.overhang, also.overlay);
  reader_.verifier()->settle(
      joint, checksum(joint.kind, {also.overlay, joint.overhang}, overlay_checksum));
  return fits;
}

// Returns false if a result is NaN or beyond the range of the value's dtype.
template <typename Number>
bool Summer::sum_and_divide(const Chunk& chunk, FloatingSum<Number>& adder,
                            std::span<Number> totals, std::span<char> out, Keeps keeps) {
  const auto& [from, how] = chunk.sum;
  const DType dtype = component_of(chunk.value.dtype);
  included_.clear();
  for (size_t term = 0; term < from.size(); ++term) {
    if (how->includes(term)) included_.push_back(term);
  }
  if (included_.empty()) std::ranges::fill(totals, Number{0});  // They hold an earlier chunk.

  for (std::span<const size_t> left = included_; !left.empty();) {
    // A kernel takes terms of one dtype, so a group also ends where the dtype changes.
    const DType stored = component_of(from[left.front()]->dtype());
    const size_t most =
        std::min({kGroupBytes / (totals.size() * size_of(stored)), group_.size(), left.size()});
    size_t count = 1;
    while (count < most && component_of(from[left[count]]->dtype()) == stored) ++count;
    const std::span<const size_t> terms = left.first(count);
    const bool is_first = left.size() == included_.size();
    left = left.subspan(count);

    if (!adder.is_direct(stored)) {
      adder.add(totals, read_group<Number>(chunk, terms, {}), stored, is_first);
    } else if (!left.empty() || stored != dtype || keeps == Keeps::totals) {
      add_group(chunk, terms, adder, totals, is_first, {});
    } else {
      return add_group(chunk, terms, adder, totals, is_first,
                       {.quotient = out.data(),
                        .divisor = static_cast<Number>(how->divisor),
                        .limit = adder.limit(dtype)});
    }
  }
  return adder.divide(totals, how->divisor, dtype, out.data());
}

// Returns false if the chunk is not all bfloat16, or has elements that must be recomputed.
bool Summer::try_bfloat16_kernels(const Chunk& chunk, std::span<char> out) {
  const auto is_bfloat16 = [](DType dtype) { return dtype == DType::bfloat16; };
  return is_bfloat16(chunk.value.dtype) &&
         std::ranges::all_of(chunk.sum.from, is_bfloat16, &Tensor::dtype) &&
         sum_and_divide(chunk, bfloat16_, totals_.take<float>(chunk.components()), out,
                        Keeps::only_means);
}

template <typename Number>
void Summer::sum_floating(const Chunk& chunk, FloatingSum<Number>& adder, std::span<char> out) {
  const std::span<Number> totals = totals_.take<Number>(chunk.components());
  if (sum_and_divide(chunk, adder, totals, out, Keeps::only_means)) return;

  sum_and_divide(chunk, adder, totals, out, Keeps::totals);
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
