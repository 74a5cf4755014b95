#include "engine/convert.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace ckavg {
namespace {

template <typename Visit>
auto with_floating_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float64: return visit(double{});
    case DType::float32: return visit(float{});
    case DType::float16: return visit(c10::Half{});
    case DType::bfloat16: return visit(c10::BFloat16{});
    case DType::float8_e4m3fn: return visit(c10::Float8_e4m3fn{});
    case DType::float8_e5m2: return visit(c10::Float8_e5m2{});
    case DType::float8_e4m3fnuz: return visit(c10::Float8_e4m3fnuz{});
    case DType::float8_e5m2fnuz: return visit(c10::Float8_e5m2fnuz{});
    case DType::float8_e8m0fnu: return visit(c10::Float8_e8m0fnu{});
    default: throw std::logic_error("not a floating dtype");
  }
}

template <typename Visit>
auto with_integer_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::int64: return visit(int64_t{});
    case DType::int32: return visit(int32_t{});
    case DType::int16: return visit(int16_t{});
    case DType::int8: return visit(int8_t{});
    case DType::uint64: return visit(uint64_t{});
    case DType::uint32: return visit(uint32_t{});
    case DType::uint16: return visit(uint16_t{});
    case DType::uint8:
    case DType::boolean: return visit(uint8_t{});
    default: throw std::logic_error("not an integer dtype");
  }
}

template <typename Visit>
void with_any_type(DType dtype, const Visit& visit) {
  if (family_of(dtype) == Family::real) {
    with_floating_type(dtype, visit);
  } else {
    with_integer_type(dtype, visit);
  }
}

template <typename Stored>
Stored load(const char* elements, size_t index) {
  Stored value{};
  std::memcpy(&value, elements + (index * sizeof value), sizeof value);
  return value;
}

template <typename Stored>
void store(char* elements, size_t index, Stored value) {
  std::memcpy(elements + (index * sizeof value), &value, sizeof value);
}

// c10 narrows a double by way of float, which would round twice. Rounding an inexact value to the
// float whose last bit is odd records that digits were lost, so the second rounding is correct.
float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (!std::isfinite(nearest) || nearest == value) return nearest;
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (std::abs(nearest) > std::abs(value)) --bits;
  return std::bit_cast<float>(bits | 1U);
}

template <typename Number>
auto decoder(const char* in, std::span<Number> out) {
  return [=]<typename Stored>(Stored /*type*/) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
    for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<Number>(load<Stored>(in, i));
  };
}

}  // namespace

void decode(DType dtype, const char* in, std::span<float> out) {
  with_floating_type(dtype, decoder(in, out));
}

void decode(DType dtype, const char* in, std::span<double> out) {
  with_any_type(dtype, decoder(in, out));
}

void decode(DType dtype, const char* in, std::span<Int128> out) {
  with_integer_type(dtype, decoder(in, out));
}

void encode(DType dtype, std::span<const float> in, char* out) {
  with_floating_type(dtype, [&]<typename Stored>(Stored /*type*/) {
    for (size_t i = 0; i < in.size(); ++i) store(out, i, static_cast<Stored>(in[i]));
  });
}

void encode(DType dtype, std::span<const double> in, char* out) {
  with_floating_type(dtype, [&]<typename Stored>(Stored /*type*/) {
    for (size_t i = 0; i < in.size(); ++i) {
      if constexpr (std::is_floating_point_v<Stored>) {
        store(out, i, static_cast<Stored>(in[i]));
      } else {
        store(out, i, Stored(round_to_odd(in[i])));
      }
    }
  });
}

bool encode(DType dtype, std::span<const Int128> in, char* out) {
  return with_integer_type(dtype, [&]<typename Stored>(Stored /*type*/) {
    using Limits = std::numeric_limits<Stored>;
    bool fits = true;
    for (size_t i = 0; i < in.size(); ++i) {
      const auto clamped = std::clamp<Int128>(in[i], Limits::min(), Limits::max());
      fits = fits && clamped == in[i];
      store(out, i, static_cast<Stored>(clamped));
    }
    return fits;
  });
}

double largest_finite(DType dtype) {
  return with_floating_type(dtype, []<typename Stored>(Stored /*type*/) {
    return static_cast<double>(std::numeric_limits<Stored>::max());
  });
}

bool has_infinity(DType dtype) {
  return size_of(dtype) > 1 || dtype == DType::float8_e5m2;  // The other float8 types have none.
}

void negate(DType dtype, char* elements, size_t count, size_t step) {
  with_any_type(dtype, [&]<typename Stored>(Stored /*type*/) {
    for (size_t i = step - 1; i < count; i += step) {
      const auto value = load<Stored>(elements, i);
      if constexpr (std::is_integral_v<Stored>) {
        store(elements, i, static_cast<Stored>(-static_cast<Int128>(value)));
      } else {
        store(elements, i, static_cast<Stored>(-value));
      }
    }
  });
}

}  // namespace ckavg
