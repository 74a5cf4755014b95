// The JSON that describes one Zarr array: ".zarray" in version 2, and "zarr.json" in version 3.
// Only what Orbax writes is supported: a regular grid, C order, and zstd or no compression.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "model/box.h"
#include "model/dtype.h"

namespace ckavg::jax {

struct ZarrMetadata {
  bool is_version_3 = false;
  std::string dtype;  ///< As NumPy and ml_dtypes name it, such as "float32" or "int4".
  Shape shape;

  /// The extent that is stored under one key. A chunk at an edge is padded to this extent.
  Shape chunk_shape;

  /// Set if each chunk is a *shard*: smaller chunks of this extent, followed by an index of them.
  std::optional<Shape> inner_shape;

  bool is_compressed = false;
  bool fills_with_zero = true;  ///< Whether an absent chunk would read as zeros.
  char separator = '.';         ///< Between the indexes in a chunk's key.

  static ZarrMetadata parse(std::string_view text, bool is_version_3);

  /// Describes uncompressed chunks that are no shards.
  static ZarrMetadata plain(bool is_version_3, DType dtype, Shape shape, Shape chunk_shape);

  /// Serialises a result of `plain`.
  [[nodiscard]] std::string to_json() const;

  /// The key of the metadata, within the array's folder.
  static std::string_view file_name(bool is_version_3) {
    return is_version_3 ? "zarr.json" : ".zarray";
  }

  /// The key, within the array's folder, of the chunk that starts at the element `origin`.
  [[nodiscard]] std::string key_of_chunk(const Shape& origin) const;
};

/// Cuts `box` into a grid of cells in row-major order. The cells at its far edges may be smaller.
std::vector<Box> cells_of(const Box& box, const Shape& cell);

}  // namespace ckavg::jax
