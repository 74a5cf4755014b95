// One array of an Orbax item, as a tensor and as a part of the output.
#pragma once

#include <string>
#include <vector>

#include "codec/decoded_source.h"
#include "formats/jax/key_store.h"
#include "formats/jax/zarr_metadata.h"
#include "model/checkpoint.h"
#include "store/fetch.h"

namespace ckavg::jax {

class ZarrArray {
 public:
  /// Reads the array's metadata and finds its chunks. If `stores_every_chunk`, a missing chunk is
  /// damage. Otherwise the saver has left out the chunks that are all zeros.
  ZarrArray(KeyStore& store, std::string name, bool is_version_3, bool stores_every_chunk);

  /// The size of the grid, for a limit on the size of a whole checkpoint.
  [[nodiscard]] uint64_t chunk_count() const;

  /// Adds the places of the shards' indexes, which `describe` reads.
  void add_index_spans(std::vector<Span>& spans) const;

  [[nodiscard]] std::variant<Tensor, Opaque> describe(DecodedSources& decoded) const;

  /// Returns the array as it is stored, which can be copied without decoding it.
  [[nodiscard]] ArrayContents copy() const;

  /// Returns the array with new elements, in uncompressed chunks. Unless `may_split`, a value whose
  /// inputs differ in their grids becomes one chunk.
  [[nodiscard]] ArrayContents replace(const ValuePtr& value, bool may_split) const;

 private:
  struct Chunk {
    Box box;           // Without any padding.
    RecordPtr stored;  // Null if the chunk is absent.
  };

  [[nodiscard]] uint64_t index_size() const;
  [[nodiscard]] std::vector<Chunk> inner_chunks() const;
  void add_chunks_of_shard(const Chunk& shard, std::vector<Chunk>& chunks) const;
  [[nodiscard]] Piece piece_of(const Chunk& chunk, uint64_t element_size,
                               DecodedSources& decoded) const;
  [[nodiscard]] const Shape& inner_shape() const {
    return metadata_.inner_shape ? *metadata_.inner_shape : metadata_.chunk_shape;
  }
  [[nodiscard]] std::string key_of(std::string_view within) const;

  std::string name_;
  bool stores_every_chunk_;
  RecordPtr stored_metadata_;
  ZarrMetadata metadata_;
  std::vector<Chunk> chunks_;  // One for each key of the grid.
};

}  // namespace ckavg::jax
