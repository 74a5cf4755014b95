#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace ckavg {

/// Wide enough for a weighted sum of 64-bit integers.
__extension__ using Int128 = __int128;

/// Every element type of every format. Has more types than c10's enum, and spares including c10.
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
  codes,  ///< Quantised or packed values, whose stored numbers cannot be averaged.
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;  ///< As in torch.
  uint8_t size;           ///< In bytes.
  Family family;
  std::string_view torch_storage;  ///< The storage class. Empty if torch saves an untyped storage.
  std::string_view safetensors;  ///< The name in safetensors. Empty if that format lacks the dtype.
  int tensorflow;                ///< TensorFlow's DataType number. 0 if TensorFlow lacks the dtype.
};

std::span<const DTypeInfo> all_dtypes();
const DTypeInfo& info(DType dtype);

/// Returns the dtype that has `value` in a column of the table, such as &DTypeInfo::name.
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

/// Returns the dtype of a complex dtype's real and imaginary parts, or any other dtype unchanged.
DType component_of(DType dtype);

/// Parses the value of --dtype, such as "bfloat16", "bf16" or "torch.bfloat16". Throws a usage
/// error unless the name is a floating-point dtype's.
DType parse_floating_dtype(std::string_view name);

}  // namespace ckavg
