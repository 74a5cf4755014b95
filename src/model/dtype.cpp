#include "model/dtype.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::float64, "float64", 8, Family::real, "DoubleStorage", "F64", 2},
    {DType::float32, "float32", 4, Family::real, "FloatStorage", "F32", 1},
    {DType::float16, "float16", 2, Family::real, "HalfStorage", "F16", 19},
    {DType::bfloat16, "bfloat16", 2, Family::real, "BFloat16Storage", "BF16", 14},
    {DType::float8_e4m3fn, "float8_e4m3fn", 1, Family::real, "", "F8_E4M3", 25},
    {DType::float8_e5m2, "float8_e5m2", 1, Family::real, "", "F8_E5M2", 24},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", 1, Family::real, "", "F8_E4M3FNUZ", 26},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", 1, Family::real, "", "F8_E5M2FNUZ", 28},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 1, Family::real, "", "F8_E8M0", 0},
    {DType::complex128, "complex128", 16, Family::complex, "ComplexDoubleStorage", "", 18},
    {DType::complex64, "complex64", 8, Family::complex, "ComplexFloatStorage", "C64", 8},
    {DType::complex32, "complex32", 4, Family::complex, "", "", 0},
    {DType::bcomplex32, "bcomplex32", 4, Family::complex, "", "", 0},
    {DType::int64, "int64", 8, Family::integer, "LongStorage", "I64", 9},
    {DType::int32, "int32", 4, Family::integer, "IntStorage", "I32", 3},
    {DType::int16, "int16", 2, Family::integer, "ShortStorage", "I16", 5},
    {DType::int8, "int8", 1, Family::integer, "CharStorage", "I8", 6},
    {DType::uint64, "uint64", 8, Family::integer, "", "U64", 23},
    {DType::uint32, "uint32", 4, Family::integer, "", "U32", 22},
    {DType::uint16, "uint16", 2, Family::integer, "", "U16", 17},
    {DType::uint8, "uint8", 1, Family::integer, "ByteStorage", "U8", 4},
    {DType::boolean, "bool", 1, Family::boolean, "BoolStorage", "BOOL", 10},
    {DType::qint32, "qint32", 4, Family::codes, "QInt32Storage", "", 13},
    {DType::qint8, "qint8", 1, Family::codes, "QInt8Storage", "", 11},
    {DType::quint8, "quint8", 1, Family::codes, "QUInt8Storage", "", 12},
    {DType::quint4x2, "quint4x2", 1, Family::codes, "QUInt4x2Storage", "", 0},
    {DType::quint2x4, "quint2x4", 1, Family::codes, "QUInt2x4Storage", "", 0},
    {DType::float4_e2m1fn_x2, "float4_e2m1fn_x2", 1, Family::codes, "", "", 0},
    {DType::bits16, "bits16", 2, Family::codes, "", "", 0},
    {DType::bits8, "bits8", 1, Family::codes, "", "", 0},
    {DType::bits4x2, "bits4x2", 1, Family::codes, "", "", 0},
    {DType::bits2x4, "bits2x4", 1, Family::codes, "", "", 0},
    {DType::bits1x8, "bits1x8", 1, Family::codes, "", "", 0},
});

static_assert(kDTypes.size() == static_cast<size_t>(DType::bits1x8) + 1 &&
                  std::ranges::is_sorted(kDTypes, {}, &DTypeInfo::dtype),
              "the table is indexed by DType");

}  // namespace

std::span<const DTypeInfo> all_dtypes() { return kDTypes; }

const DTypeInfo& info(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)); }

DType component_of(DType dtype) {
  switch (dtype) {
    case DType::complex128: return DType::float64;
    case DType::complex64: return DType::float32;
    case DType::complex32: return DType::float16;
    case DType::bcomplex32: return DType::bfloat16;
    default: return dtype;
  }
}

DType parse_floating_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  if (is_one_of(name, {"fp64", "double"})) return DType::float64;
  if (is_one_of(name, {"fp32", "float"})) return DType::float32;
  if (is_one_of(name, {"fp16", "half"})) return DType::float16;
  if (name == "bf16") return DType::bfloat16;
  std::vector<std::string> choices;
  for (const DTypeInfo& row : kDTypes) {
    // e8m0 has no sign and no zero: it holds scales, not weights.
    if (row.family != Family::real || row.dtype == DType::float8_e8m0fnu) continue;
    if (row.name == name) return row.dtype;
    choices.emplace_back(row.name);
  }
  fail(ErrorKind::usage, "--dtype takes one of {}, not {}", join(choices, ", "), quote(name));
}

}  // namespace ckavg
