#include "formats/jax/zarr_array.h"

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "formats/jax/pytree.h"

namespace ckavg::jax {
namespace {

// A shard's index has an offset and a length for each inner chunk, and then its own checksum.
constexpr uint64_t kIndexEntryBytes = 16;
constexpr uint64_t kIndexChecksumBytes = 4;

// A host that restores an array fetches whole chunks, so a large array is written in blocks.
constexpr uint64_t kBlockBytes = uint64_t{32} << 20U;

// Returns whether evaluating `value` cell by cell reads each compressed chunk front to back.
bool suits_grid(const ValuePtr& value, const Shape& cell) {
  bool suits = true;
  for (size_t axis = 0; axis < cell.size(); ++axis)
    suits = suits && value->shape[axis] % cell[axis] == 0;
  for_each_read(Elements::whole(value), [&](const Read& read) {
    suits = suits && (!read.tensor.is_sequential() || read.tensor.first_piece().box.extent == cell);
  });
  return suits;
}

// Blocks of whole rows are in row-major order, in which any grid can be read front to back.
Shape block_of_rows(const Value& value, bool may_split) {
  Shape block = value.shape;
  for (uint64_t& size : block) size = std::max<uint64_t>(size, 1);
  const uint64_t blocks = may_split ? (value.bytes() / kBlockBytes) + 1 : 1;
  if (!block.empty()) block.front() = (block.front() + blocks - 1) / blocks;
  return block;
}

}  // namespace

ZarrArray::ZarrArray(KeyStore& store, std::string name, bool is_version_3, bool stores_every_chunk)
    : name_(std::move(name)),
      stores_every_chunk_(stores_every_chunk),
      stored_metadata_(store.find(key_of(ZarrMetadata::file_name(is_version_3)))) {
  if (!stored_metadata_)
    fail(ErrorKind::corrupt, "it lists the array {}, but does not hold it. Did its save finish?",
         quote(name_));
  try {
    metadata_ = ZarrMetadata::parse(stored_metadata_->read(limits::kArrayHeader), is_version_3);
  } catch (const Error& error) {
    if (is_failure_to_read(error)) throw;
    fail(error.kind(), "the array {}: {}", quote(name_), error.what());
  }
  for (Box& box : cells_of(Box::whole(metadata_.shape), metadata_.chunk_shape)) {
    const std::string key = key_of(metadata_.key_of_chunk(box.origin));
    chunks_.push_back({std::move(box), store.find(key)});
    if (!chunks_.back().stored && stores_every_chunk)
      fail(ErrorKind::corrupt, "it lacks the chunk {}. Did every process finish saving?",
           quote(key));
  }
}

std::string ZarrArray::key_of(std::string_view within) const {
  return name_.empty() ? std::string(within) : fmt::format("{}/{}", name_, within);
}

uint64_t ZarrArray::chunk_count() const {
  return checked_multiply(chunks_.size(), volume(metadata_.chunk_shape) / volume(inner_shape()));
}

uint64_t ZarrArray::index_size() const {
  return (volume(metadata_.chunk_shape) / volume(inner_shape()) * kIndexEntryBytes) +
         kIndexChecksumBytes;
}

void ZarrArray::add_index_spans(std::vector<Span>& spans) const {
  for (const auto& [box, stored] : chunks_) {
    if (metadata_.inner_shape && stored && stored->size >= index_size())
      spans.push_back(
          {stored->source.get(), stored->offset + stored->size - index_size(), index_size()});
  }
}

void ZarrArray::add_chunks_of_shard(const Chunk& shard, std::vector<Chunk>& chunks) const {
  const Record& stored = *shard.stored;
  const auto check = [&](bool is_sound) {
    if (!is_sound)
      fail(ErrorKind::corrupt, "the index of the chunk {} is damaged", quote(stored.name));
  };
  check(stored.size >= index_size());
  const uint64_t data_size = stored.size - index_size();
  const std::string index = stored.source->read(stored.offset + data_size, index_size());
  ByteReader whole(index, "a shard's index");
  ByteReader in(whole.take(index.size() - kIndexChecksumBytes), "a shard's index");
  const uint32_t found = checksum(Crc::crc32c, whole.since(0));
  check(whole.read<uint32_t>() == found);

  // The index also covers the cells that lie in the shard's padding.
  for (Box& box : cells_of({shard.box.origin, metadata_.chunk_shape}, inner_shape())) {
    const auto offset = in.read<uint64_t>();
    const auto size = in.read<uint64_t>();
    if (!overlap(box, shard.box)) continue;
    for (size_t axis = 0; axis < box.extent.size(); ++axis)
      box.extent[axis] = shared_span(box, shard.box, axis).second;
    const bool is_absent = offset == std::numeric_limits<uint64_t>::max() && size == offset;
    check(is_absent ? !stores_every_chunk_ : offset <= data_size && size <= data_size - offset);
    const Record inner = {stored.source, stored.name, stored.offset + offset, size};
    chunks.push_back({std::move(box), is_absent ? nullptr : std::make_shared<Record>(inner)});
  }
}

std::vector<ZarrArray::Chunk> ZarrArray::inner_chunks() const {
  std::vector<Chunk> chunks;
  for (const Chunk& chunk : chunks_) {
    if (metadata_.inner_shape && chunk.stored) {
      add_chunks_of_shard(chunk, chunks);
    } else {
      chunks.push_back(chunk);
    }
  }
  return chunks;
}

Piece ZarrArray::piece_of(const Chunk& chunk, uint64_t element_size,
                          DecodedSources& decoded) const {
  if (!chunk.stored) {
    if (!metadata_.fills_with_zero)
      fail(ErrorKind::unsupported, "{} lacks a chunk, and its fill value is not 0", quote(name_));
    const SourcePtr zero =
        source_derived_from(*stored_metadata_->source, name_, std::string(element_size, '\0'));
    return {whole_record(zero), 0, chunk.box, Shape(chunk.box.extent.size())};
  }
  const Record& stored = *chunk.stored;
  const uint64_t size = volume(inner_shape()) * element_size;
  RecordPtr record = chunk.stored;
  if (metadata_.is_compressed) {
    record = std::make_shared<Record>(
        Record{decoded.open(stored, Compression::zstd, size), stored.name, 0, size});
  } else if (stored.size != size) {
    fail(ErrorKind::corrupt, "the chunk {} has {}, but should have {}", quote(stored.name),
         count_of(stored.size, "byte"), size);
  }
  return {record, 0, chunk.box, packed_strides(inner_shape(), row_major(inner_shape().size()))};
}

std::variant<Tensor, Opaque> ZarrArray::describe(DecodedSources& decoded) const {
  const std::optional<DType> dtype = dtype_named(metadata_.dtype);
  // Each of ml_dtypes' narrow types, such as int4, takes a whole byte for an element.
  static const Pattern narrow(R"(u?int[1-7]|float[4-8]_\w+)");
  if (!dtype && !narrow.match(metadata_.dtype))
    fail(ErrorKind::unsupported, "{} has the unknown dtype {}", quote(name_),
         quote(metadata_.dtype));
  const DType stored_as = dtype.value_or(DType::uint8);
  std::vector<Piece> pieces;
  for (const Chunk& chunk : inner_chunks())
    pieces.push_back(piece_of(chunk, size_of(stored_as), decoded));
  Tensor tensor(name_, stored_as, metadata_.shape, std::move(pieces));
  if (dtype) return tensor;
  return Opaque{
      fmt::format("an array of {}", metadata_.dtype), metadata_.dtype, {std::move(tensor)}};
}

ArrayContents ZarrArray::copy() const {
  ArrayContents contents = {
      {key_of(ZarrMetadata::file_name(metadata_.is_version_3)), stored_metadata_}};
  for (const auto& [box, stored] : chunks_) {
    if (stored) contents.push_back({key_of(metadata_.key_of_chunk(box.origin)), stored});
  }
  return contents;
}

ArrayContents ZarrArray::replace(const ValuePtr& value, bool may_split) const {
  const Shape cell =
      suits_grid(value, inner_shape()) ? inner_shape() : block_of_rows(*value, may_split);
  const ZarrMetadata written =
      ZarrMetadata::plain(metadata_.is_version_3, value->dtype, value->shape, cell);
  ArrayContents contents = {{key_of(ZarrMetadata::file_name(written.is_version_3)),
                             whole_record(source_from_bytes(name_, written.to_json()))}};
  for (const Box& box : cells_of(Box::whole(value->shape), cell)) {
    // Only the last block of rows can be short, so its padding comes at its end.
    contents.push_back({key_of(written.key_of_chunk(box.origin)),
                        Elements{value, box, row_major(cell.size())},
                        (volume(cell) - volume(box.extent)) * size_of(value->dtype)});
  }
  return contents;
}

}  // namespace ckavg::jax
