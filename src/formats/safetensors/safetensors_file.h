// A safetensors file, which has no magic number and no checksums:
//
//   8 bytes   the header's length
//   header    JSON: {name: {"dtype", "shape", "data_offsets": [begin, end]}, "__metadata__": {...}}
//   data      the tensors in row-major order, with no gaps
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "formats/driver.h"

namespace ckavg::safetensors {

constexpr Format kFormat = {.name = "safetensors", .suffix = ".safetensors"};

extern const Driver kDriver;

/// Lays out a file that holds only `weights`. The format cannot tie tensors, so a value with two
/// names is written twice.
OutputFile lay_out_weights(std::span<const NamedValue> weights, const std::string& provenance);

}  // namespace ckavg::safetensors
