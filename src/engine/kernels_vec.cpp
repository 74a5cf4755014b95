// Compiled once for each instruction set, as ATen's kernels are. The build defines CPU_CAPABILITY,
// which selects at::vec's implementation, and CKAVG_KERNELS, the name of the table below.
//
// The entry points are flattened. An inline function that stayed out of line here would be built
// for this instruction set, and the linker could hand that copy to every other caller.

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "engine/kernels.h"
#include "engine/merge_loops.h"

namespace ckavg {
namespace {

using at::vec::Vectorized;

// Two vectors of sums, since one vector of 16-bit floats widens to two.
template <typename Number>
struct Pair {
  static constexpr size_t kHalf = Vectorized<Number>::size();
  static constexpr size_t kSize = 2 * kHalf;

  Vectorized<Number> low;
  Vectorized<Number> high;

  template <typename Stored>
  static Pair load(const Stored* from) {
    if constexpr (std::is_same_v<Stored, Number>) {
      return {Vectorized<Number>::loadu(from), Vectorized<Number>::loadu(from + kHalf)};
    } else {
#ifdef __aarch64__
      // For NEON, `load_to_float` converts one element at a time.
      const auto [first, second] = at::vec::convert_to_float(Vectorized<Stored>::loadu(from));
      return {first, second};
#else
      // Load each half separately, since splitting one wide load costs more than a second load.
      Pair pair;
      at::vec::load_to_float(from, pair.low);
      at::vec::load_to_float(from + kHalf, pair.high);
      return pair;
#endif
    }
  }

  template <bool kScaled>
  void add(const Pair& values, const Vectorized<Number>& factor) {
    low = low + (kScaled ? values.low * factor : values.low);
    high = high + (kScaled ? values.high * factor : values.high);
  }

  template <typename Stored>
  void store(Stored* to) const {
    if constexpr (std::is_same_v<Stored, Number>) {
      low.store(to);
      high.store(to + kHalf);
    } else {
      at::vec::convert_from_float<Stored>(low, high).store(to);
    }
  }
};

// Two pairs per iteration keep the adders busy. The remaining elements are processed one by one,
// and are never interleaved.
template <typename Number>
constexpr size_t kStep = 2 * Pair<Number>::kSize;

// Each 32 bits of bfloat16 hold an even and an odd element, and a shift or a mask turns either into
// a float. Leaving the even and the odd elements in separate vectors avoids shuffles, which are
// most of the cost.
struct Interleaved {
  using Bits = Vectorized<int32_t>;

  template <typename Number>
  static Pair<Number> load(const c10::BFloat16* from) {
    const Bits both = Bits::loadu(from);
    return {at::vec::cast<float>(both << Bits(16)), at::vec::cast<float>(both & Bits(kHigh))};
  }

  static void store(const Pair<float>& pair, c10::BFloat16* to) {
    const Bits even = (rounded(pair.low) >> Bits(16)) & Bits(~kHigh);
    (even | (rounded(pair.high) & Bits(kHigh))).store(to);
  }

 private:
  static constexpr int32_t kHigh = -0x10000;

  // Rounds to nearest even, and leaves the result in the high 16 bits. Only a finite value in range
  // comes out right.
  static Bits rounded(const Vectorized<float>& values) {
    const Bits bits = at::vec::cast<int32_t>(values);
    const Bits odd = (bits >> Bits(16)) & Bits(1);
    // The minimum keeps a NaN's bits from overflowing.
    return at::vec::minimum(bits, Bits(0x7f800000)) + Bits(0x7fff) + odd;
  }
};

struct InOrder {
  template <typename Number, typename Stored>
  static Pair<Number> load(const Stored* from) {
    return Pair<Number>::load(from);
  }

  template <typename Number, typename Stored>
  static void store(const Pair<Number>& pair, Stored* to) {
    pair.store(to);
  }
};

// The exclusive-or of one step's bytes of several terms.
template <size_t kBytes>
class OverlayStep {
 public:
  OverlayStep() { vectors_.fill(Bits(0)); }

  void add(const char* bytes) {
    for (size_t i = 0; i < vectors_.size(); ++i) {
      vectors_[i] = vectors_[i] ^ Bits::loadu(bytes + (i * sizeof(Bits)));
    }
  }

  void store(char* to) const {
    for (size_t i = 0; i < vectors_.size(); ++i) vectors_[i].store(to + (i * sizeof(Bits)));
  }

 private:
  using Bits = Vectorized<int32_t>;

  std::array<Bits, kBytes / sizeof(Bits)> vectors_;
};

// Divides sums, stores the means, and remembers whether all the means were in range.
template <typename Order, typename Stored, typename Number>
class Divider {
 public:
  Divider(char* out, Number divisor, Number limit)
      : out_(reinterpret_cast<Stored*>(out)), divisor_(divisor), limit_(limit) {}

  void store_mean(size_t index, const Pair<Number>& total) {
    const Vectorized<Number> divisors(divisor_);
    const Vectorized<Number> limits(limit_);
    const Pair<Number> mean{total.low / divisors, total.high / divisors};
    fitting_ = fitting_ & (mean.low.abs() <= limits) & (mean.high.abs() <= limits);
    Order::store(mean, out_ + index);
  }

  void store_mean(size_t index, Number total) {
    const Number mean = total / divisor_;
    rest_fits_ = rest_fits_ && std::abs(mean) <= limit_;
    out_[index] = static_cast<Stored>(mean);
  }

  [[nodiscard]] bool all_fit() const { return rest_fits_ && fitting_.zero_mask() == 0; }

 private:
  // All ones. A lane turns to 0 when a mean in it is out of range.
  Vectorized<Number> fitting_ = Vectorized<Number>(0) <= Vectorized<Number>(0);
  Stored* out_;
  Number divisor_;
  Number limit_;
  bool rest_fits_ = true;
};

template <typename Order, typename Stored, bool kScaled, typename Number>
bool add_terms(Number* sum, std::span<const Term<Number>> terms, size_t count, bool first,
               Byproducts<Number> also) {
  // Adding to -0 changes no number, where adding to 0 would turn -0 into 0.
  constexpr Number kNothing = -0.0;
  const Pair<Number> nothing{Vectorized<Number>(kNothing), Vectorized<Number>(kNothing)};
  const auto elements = [](const Term<Number>& term) {
    return reinterpret_cast<const Stored*>(term.elements);
  };
  Divider<Order, Stored, Number> divider(also.quotient, also.divisor, also.limit);
  size_t i = 0;
  for (; i + kStep<Number> <= count; i += kStep<Number>) {
    const size_t j = i + Pair<Number>::kSize;
    Pair<Number> near = first ? nothing : Pair<Number>::load(sum + i);
    Pair<Number> far = first ? nothing : Pair<Number>::load(sum + j);
    OverlayStep<kStep<Number> * sizeof(Stored)> overlay;
    for (const Term<Number>& term : terms) {
      const Vectorized<Number> factor(term.factor);
      near.template add<kScaled>(Order::template load<Number>(elements(term) + i), factor);
      far.template add<kScaled>(Order::template load<Number>(elements(term) + j), factor);
      if (term.overlaid != nullptr) overlay.add(term.overlaid + (i * sizeof(Stored)));
    }
    if (also.overlay != nullptr) overlay.store(also.overlay + (i * sizeof(Stored)));
    if (also.quotient != nullptr) {
      divider.store_mean(i, near);
      divider.store_mean(j, far);
    } else {
      near.store(sum + i);
      far.store(sum + j);
    }
  }
  if (also.overlay != nullptr) {
    overlay_bytes(terms, i * sizeof(Stored), count * sizeof(Stored), also.overlay);
  }
  for (; i < count; ++i) {
    if (first) sum[i] = kNothing;
    for (const Term<Number>& term : terms)
      sum[i] += static_cast<Number>(elements(term)[i]) * term.factor;
    if (also.quotient != nullptr) divider.store_mean(i, sum[i]);
  }
  return divider.all_fit();
}

// A plain mean multiplies by 1, which changes no bit and is a third of the work.
template <typename Order, typename Stored, typename Number>
bool add_loop(Number* sum, std::span<const Term<Number>> terms, size_t count, bool first,
              Byproducts<Number> also) {
  if (std::ranges::all_of(terms, [](const Term<Number>& term) { return term.factor == 1; })) {
    return add_terms<Order, Stored, false>(sum, terms, count, first, also);
  }
  return add_terms<Order, Stored, true>(sum, terms, count, first, also);
}

template <typename Order, typename Stored, typename Number>
bool divide_loop(char* out, const Number* sum, size_t count, Number divisor, Number limit) {
  Divider<Order, Stored, Number> divider(out, divisor, limit);
  size_t i = 0;
  for (; i < count - (count % kStep<Number>); i += Pair<Number>::kSize) {
    divider.store_mean(i, Pair<Number>::load(sum + i));
  }
  for (; i < count; ++i) divider.store_mean(i, sum[i]);
  return divider.all_fit();
}

// Calls `loop` with a null pointer to the type that `dtype` stands for.
template <typename Number, typename Loop>
auto with_stored_type(DType dtype, const Loop& loop) {
  if constexpr (std::is_same_v<Number, float>) {
    if (dtype == DType::float16) return loop(static_cast<c10::Half*>(nullptr));
    if (dtype == DType::bfloat16) return loop(static_cast<c10::BFloat16*>(nullptr));
  }
  return loop(static_cast<Number*>(nullptr));
}

template <typename Number>
[[gnu::flatten]] bool add(Number* sum, std::span<const Term<Number>> terms, DType dtype,
                          size_t count, bool first, Byproducts<Number> also) {
  return with_stored_type<Number>(dtype, [&]<typename Stored>(Stored* /*type*/) {
    return add_loop<InOrder, Stored>(sum, terms, count, first, also);
  });
}

template <typename Number>
[[gnu::flatten]] bool divide(char* out, const Number* sum, DType dtype, size_t count,
                             Number divisor, Number limit) {
  return with_stored_type<Number>(dtype, [&]<typename Stored>(Stored* /*type*/) {
    return divide_loop<InOrder, Stored>(out, sum, count, divisor, limit);
  });
}

[[gnu::flatten]] bool add_bfloat16(float* sum, std::span<const Term<float>> terms, DType /*dtype*/,
                                   size_t count, bool first, Byproducts<float> also) {
  return add_loop<Interleaved, c10::BFloat16>(sum, terms, count, first, also);
}

[[gnu::flatten]] bool divide_bfloat16(char* out, const float* sum, DType /*dtype*/, size_t count,
                                      float divisor, float limit) {
  return divide_loop<Interleaved, c10::BFloat16>(out, sum, count, divisor, limit);
}

}  // namespace

extern const Kernels CKAVG_KERNELS;
const Kernels CKAVG_KERNELS = {CKAVG_KERNELS_NAME,
                               {add<float>, divide<float>},
                               {add<double>, divide<double>},
                               {add_bfloat16, divide_bfloat16},
                               merge_loops::kTable};

}  // namespace ckavg
