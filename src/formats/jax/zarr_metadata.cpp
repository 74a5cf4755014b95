#include "formats/jax/zarr_metadata.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/json.h"
#include "formats/jax/pytree.h"

namespace ckavg::jax {
namespace {

// Version 2 spells out only the names of the dtypes that NumPy lacks.
using Spelling = std::pair<std::string_view, std::string_view>;
constexpr auto kVersion2Spellings = std::to_array<Spelling>({
    {"<f8", "float64"},
    {"<f4", "float32"},
    {"<f2", "float16"},
    {"<c16", "complex128"},
    {"<c8", "complex64"},
    {"<i8", "int64"},
    {"<i4", "int32"},
    {"<i2", "int16"},
    {"|i1", "int8"},
    {"<u8", "uint64"},
    {"<u4", "uint32"},
    {"<u2", "uint16"},
    {"|u1", "uint8"},
    {"|b1", "bool"},
});

[[noreturn]] void refuse_setting(std::string_view what, const Json& value) {
  fail(ErrorKind::unsupported,
       "its Zarr {} is {}, which Orbax does not write and ckavg does not read", what,
       quote(to_text(value)));
}

Shape read_extents(const Json& fields, std::string_view path) {
  const Json& sizes = at_path(fields, path);
  if (!sizes.is_array() || !std::ranges::all_of(sizes, &Json::is_number_unsigned))
    fail(ErrorKind::corrupt, "its Zarr {} is not a list of sizes", path);
  limits::kRank.check(sizes.size());
  auto shape = sizes.get<Shape>();
  checked_multiply(volume(shape), 16);  // So that the size in bytes cannot overflow in any dtype.
  for (const uint64_t size : shape) checked_multiply(size, 2);
  return shape;
}

void read_version_2(const Json& fields, ZarrMetadata& array) {
  array.dtype = text_at(fields, "dtype").value_or("");
  const auto* spelling = std::ranges::find(kVersion2Spellings, array.dtype, &Spelling::first);
  if (spelling != kVersion2Spellings.end()) array.dtype = spelling->second;
  array.chunk_shape = read_extents(fields, "chunks");
  array.is_compressed = !at_path(fields, "compressor").is_null();
  if (array.is_compressed && text_at(fields, "compressor/id") != "zstd")
    refuse_setting("compressor", at_path(fields, "compressor"));
  if (!at_path(fields, "filters").empty()) refuse_setting("filters", at_path(fields, "filters"));
  if (text_at(fields, "order") != "C") refuse_setting("order", at_path(fields, "order"));
  array.separator = text_at(fields, "dimension_separator") == "/" ? '/' : '.';
}

// Returns the codecs' names, after checking that none of them swaps bytes.
std::vector<std::string> codec_names(const Json& codecs) {
  std::vector<std::string> names;
  for (const Json& codec : codecs) {
    if (text_at(codec, "configuration/endian") == "big") refuse_setting("codec", codec);
    names.push_back(text_at(codec, "name").value_or(""));
  }
  return names;
}

void read_version_3(const Json& fields, ZarrMetadata& array) {
  using Names = std::vector<std::string>;
  array.dtype = text_at(fields, "data_type").value_or("");
  if (text_at(fields, "chunk_grid/name") != "regular")
    refuse_setting("grid", at_path(fields, "chunk_grid"));
  array.chunk_shape = read_extents(fields, "chunk_grid/configuration/chunk_shape");
  const Json& keys = at_path(fields, "chunk_key_encoding");
  if (text_at(keys, "name") != "default") refuse_setting("encoding of keys", keys);
  array.separator = text_at(keys, "configuration/separator") == "." ? '.' : '/';

  const Json* codecs = &at_path(fields, "codecs");
  if (codec_names(*codecs) == Names{"sharding_indexed"}) {
    const Json& sharding = at_path(*codecs, "-1/configuration");
    if (codec_names(at_path(sharding, "index_codecs")) != Names{"bytes", "crc32c"} ||
        text_at(sharding, "index_location") == "start")
      refuse_setting("sharding", sharding);
    array.inner_shape = read_extents(sharding, "chunk_shape");
    codecs = &at_path(sharding, "codecs");
  }
  array.is_compressed = codec_names(*codecs) == Names{"bytes", "zstd"};
  if (!array.is_compressed && codec_names(*codecs) != Names{"bytes"})
    refuse_setting("list of codecs", *codecs);
}

void check_grid(const ZarrMetadata& array) {
  const Shape& inner = array.inner_shape.value_or(array.chunk_shape);
  bool fits = array.chunk_shape.size() == array.shape.size() && inner.size() == array.shape.size();
  for (size_t axis = 0; fits && axis < inner.size(); ++axis)
    fits = inner[axis] > 0 && array.chunk_shape[axis] > 0 &&
           array.chunk_shape[axis] % inner[axis] == 0;
  if (!fits) {
    fail(ErrorKind::corrupt, "its chunks of {} do not fit its shape {}",
         to_string(array.chunk_shape), to_string(array.shape));
  }
}

}  // namespace

ZarrMetadata ZarrMetadata::parse(std::string_view text, bool is_version_3) {
  const Json fields = parse_json(text);
  ZarrMetadata array{.is_version_3 = is_version_3, .shape = read_extents(fields, "shape")};
  is_version_3 ? read_version_3(fields, array) : read_version_2(fields, array);
  const Json& fill = at_path(fields, "fill_value");
  array.fills_with_zero =
      fill.is_null() || fill == 0 || fill == false || fill == Json::array({0, 0});
  check_grid(array);
  return array;
}

ZarrMetadata ZarrMetadata::plain(bool is_version_3, DType dtype, Shape shape, Shape chunk_shape) {
  if (!dtype_named(name_of(dtype))) fail(ErrorKind::unsupported, "JAX has no {}", name_of(dtype));
  return {.is_version_3 = is_version_3,
          .dtype = std::string(name_of(dtype)),
          .shape = std::move(shape),
          .chunk_shape = std::move(chunk_shape),
          .separator = is_version_3 ? '/' : '.'};
}

std::string ZarrMetadata::to_json() const {
  if (!is_version_3) {
    const auto* spelling = std::ranges::find(kVersion2Spellings, dtype, &Spelling::second);
    return to_text({{"zarr_format", 2},
                    {"shape", shape},
                    {"chunks", chunk_shape},
                    {"dtype", spelling != kVersion2Spellings.end() ? spelling->first : dtype},
                    {"compressor", nullptr},
                    {"fill_value", nullptr},
                    {"filters", nullptr},
                    {"order", "C"},
                    {"dimension_separator", "."}});
  }
  OrderedJson zero = dtype.starts_with("complex") ? OrderedJson::array({0, 0}) : OrderedJson(0);
  if (dtype == "bool") zero = false;
  const OrderedJson bytes_codec = {{"name", "bytes"}, {"configuration", {{"endian", "little"}}}};
  return to_text(
      {{"zarr_format", 3},
       {"node_type", "array"},
       {"shape", shape},
       {"data_type", dtype},
       {"chunk_grid", {{"name", "regular"}, {"configuration", {{"chunk_shape", chunk_shape}}}}},
       {"chunk_key_encoding", {{"name", "default"}}},
       {"fill_value", zero},
       {"codecs", OrderedJson::array({bytes_codec})}});
}

std::string ZarrMetadata::key_of_chunk(const Shape& origin) const {
  std::string key = is_version_3 ? "c" : "";
  for (size_t axis = 0; axis < origin.size(); ++axis) {
    if (!key.empty()) key += separator;
    key += std::to_string(origin[axis] / chunk_shape[axis]);
  }
  return key.empty() ? "0" : key;
}

std::vector<Box> cells_of(const Box& box, const Shape& cell) {
  Shape counts;
  for (size_t axis = 0; axis < cell.size(); ++axis)
    counts.push_back((box.extent[axis] + cell[axis] - 1) / cell[axis]);
  limits::kTensors.check(volume(counts));
  std::vector<Box> cells(volume(counts), box);
  for (size_t index = 0; index < cells.size(); ++index) {
    for (size_t axis = cell.size(), rest = index; axis-- > 0; rest /= counts[axis]) {
      const uint64_t start = rest % counts[axis] * cell[axis];
      cells[index].origin[axis] += start;
      cells[index].extent[axis] = std::min(cell[axis], box.extent[axis] - start);
    }
  }
  return cells;
}

}  // namespace ckavg::jax
