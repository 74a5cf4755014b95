#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace ckavg {

/// Wide enough for a weighted sum of 64-bit integers.
__extension__ using Int128 = __int128;

/// Every element type of every format. It is wider than c10's, and keeps that header out of here.
enum class DType : uint8_t {
  float64,
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  complex128,
  complex64,
  complex32,
  bcomplex32,
  int64,
  int32,
  int16,
  int8,
  uint64,
  uint32,
  uint16,
  uint8,
  boolean,
  qint32,
  qint8,
  quint8,
  quint4x2,
  quint2x4,
  float4_e2m1fn_x2,
  bits16,
  bits8,
  bits4x2,
  bits2x4,
  bits1x8,
};

enum class Family : uint8_t {
  real,
  complex,
  integer,
  boolean,
  codes,  ///< Quantised or packed, so that the mean of the bytes means nothing.
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;  ///< As in torch.
  uint8_t size;
  Family family;
  std::string_view torch_storage;  ///< Empty where torch saves it untyped.
  std::string_view safetensors;    ///< Empty where the format lacks it.
  int tensorflow;                  ///< 0 where the format lacks it.
};

std::span<const DTypeInfo> all_dtypes();
const DTypeInfo& info(DType dtype);

/// The dtype that has `value` in a column of the table, such as &DTypeInfo::name.
template <typename Field, typename Value>
std::optional<DType> find_dtype(Field DTypeInfo::* column, const Value& value) {
  for (const DTypeInfo& row : all_dtypes()) {
    if (row.*column == value && row.*column != Field{}) return row.dtype;
  }
  return std::nullopt;
}

inline uint64_t size_of(DType dtype) { return info(dtype).size; }
inline Family family_of(DType dtype) { return info(dtype).family; }
inline std::string_view name_of(DType dtype) { return info(dtype).name; }

/// The type of a complex number's halves. Any other dtype is its own.
DType component_of(DType dtype);

/// The floating dtype that a user names, as "bfloat16", "bf16" or "torch.bfloat16".
DType parse_floating_dtype(std::string_view name);

}  // namespace ckavg
