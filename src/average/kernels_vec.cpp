// Compiled once for each instruction set, as ATen's kernels are. The build defines CPU_CAPABILITY,
// which selects at::vec's implementation, and CKAVG_KERNELS, the name of the table below.
//
// The entry points are flattened. An inline function that stayed out of line here would be built
// for this instruction set, and the linker could hand that copy to every other caller.

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>
#include <type_traits>

#include "average/kernels.h"

namespace ckavg {
namespace {

using at::vec::Vectorized;

// Two vectors of sums, since that is what one vector of 16-bit floats holds.
template <typename Sum>
struct Pair {
  static constexpr size_t kHalf = Vectorized<Sum>::size();
  static constexpr size_t kSize = 2 * kHalf;

  Vectorized<Sum> low;
  Vectorized<Sum> high;

  template <typename Stored>
  static Pair load(const Stored* from) {
    if constexpr (std::is_same_v<Stored, Sum>) {
      return {Vectorized<Sum>::loadu(from), Vectorized<Sum>::loadu(from + kHalf)};
    } else {
      // Each half by itself, since splitting one wide load costs more than a second load.
      Pair pair;
      at::vec::load_to_float(from, pair.low);
      at::vec::load_to_float(from + kHalf, pair.high);
      return pair;
    }
  }

  template <typename Stored>
  void store(Stored* to) const {
    if constexpr (std::is_same_v<Stored, Sum>) {
      low.store(to);
      high.store(to + kHalf);
    } else {
      at::vec::convert_from_float<Stored>(low, high).store(to);
    }
  }
};

template <typename Stored, typename Sum>
void add_loop(Sum* sum, std::span<const Term<Sum>> terms, size_t count, bool first) {
  // Adding to -0 changes no number, where adding to 0 would turn -0 into 0.
  constexpr Sum kNothing = -0.0;
  const Pair<Sum> nothing{Vectorized<Sum>(kNothing), Vectorized<Sum>(kNothing)};
  const auto elements = [](const Term<Sum>& term) {
    return reinterpret_cast<const Stored*>(term.elements);
  };
  size_t i = 0;
  for (; i + Pair<Sum>::kSize <= count; i += Pair<Sum>::kSize) {
    Pair<Sum> total = first ? nothing : Pair<Sum>::load(sum + i);
    for (const Term<Sum>& term : terms) {
      const auto values = Pair<Sum>::load(elements(term) + i);
      const Vectorized<Sum> factor(term.factor);
      total = {total.low + (values.low * factor), total.high + (values.high * factor)};
    }
    total.store(sum + i);
  }
  for (; i < count; ++i) {
    if (first) sum[i] = kNothing;
    for (const Term<Sum>& term : terms) sum[i] += static_cast<Sum>(elements(term)[i]) * term.factor;
  }
}

template <typename Sum, typename Stored>
bool divide_loop(Stored* out, const Sum* sum, size_t count, Sum divisor, Sum limit) {
  const Vectorized<Sum> divisors(divisor);
  const Vectorized<Sum> limits(limit);
  Vectorized<Sum> fitting(1);  // A lane turns to 0 when a mean in it is out of range.
  size_t i = 0;
  for (; i + Pair<Sum>::kSize <= count; i += Pair<Sum>::kSize) {
    const auto total = Pair<Sum>::load(sum + i);
    const Pair<Sum> mean{total.low / divisors, total.high / divisors};
    fitting = fitting & mean.low.abs().le(limits) & mean.high.abs().le(limits);
    mean.store(out + i);
  }
  bool fits = fitting.zero_mask() == 0;
  for (; i < count; ++i) {
    const Sum mean = sum[i] / divisor;
    fits = fits && std::abs(mean) <= limit;
    out[i] = static_cast<Stored>(mean);
  }
  return fits;
}

// Calls `loop` with a null pointer to the type that `dtype` stands for.
template <typename Sum, typename Loop>
auto with_stored_type(DType dtype, const Loop& loop) {
  if constexpr (std::is_same_v<Sum, float>) {
    if (dtype == DType::float16) return loop(static_cast<c10::Half*>(nullptr));
    if (dtype == DType::bfloat16) return loop(static_cast<c10::BFloat16*>(nullptr));
  }
  return loop(static_cast<Sum*>(nullptr));
}

template <typename Sum>
[[gnu::flatten]] void add(Sum* sum, std::span<const Term<Sum>> terms, DType dtype, size_t count,
                          bool first) {
  with_stored_type<Sum>(dtype, [&]<typename Stored>(Stored* /*type*/) {
    add_loop<Stored>(sum, terms, count, first);
  });
}

template <typename Sum>
[[gnu::flatten]] bool divide(char* out, const Sum* sum, DType dtype, size_t count, Sum divisor,
                             Sum limit) {
  return with_stored_type<Sum>(dtype, [&]<typename Stored>(Stored* /*type*/) {
    return divide_loop(reinterpret_cast<Stored*>(out), sum, count, divisor, limit);
  });
}

}  // namespace

extern const Kernels CKAVG_KERNELS;
const Kernels CKAVG_KERNELS = {
    CKAVG_KERNELS_NAME, {add<float>, divide<float>}, {add<double>, divide<double>}};

}  // namespace ckavg
