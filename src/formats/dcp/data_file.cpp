#include "formats/dcp/data_file.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "store/fetch.h"

namespace ckavg::dcp {
namespace {

Piece read_chunk(const SourcePtr& file, const Index& index, const Blob& blob) {
  const Item& item = index.items[blob.item];
  const Box box = index.box_of(blob);
  const Tensor chunk = pytorch::read_tensor_zip(file, blob.offset, blob.size, item.name);
  if (chunk.dtype() != item.dtype || chunk.shape() != box.extent) {
    fail(ErrorKind::corrupt, "the chunk of {} at {} should be {} {}, but is {} {}",
         quote(item.name), to_string(box.origin), name_of(*item.dtype), to_string(box.extent),
         name_of(chunk.dtype()), to_string(chunk.shape()));
  }
  if (chunk.conjugated || chunk.negated) {
    fail(ErrorKind::unsupported, "a chunk of {} is a lazily conjugated or negated view",
         quote(item.name));
  }
  Piece piece = chunk.first_piece();
  piece.box.origin = box.origin;
  // Every chunk's record is called "data/0" in its zip, so name the record after the tensor.
  Record record = *piece.record;
  record.name = item.name;
  piece.record = std::make_shared<Record>(std::move(record));
  return piece;
}

void refuse_if_safetensors(const Source& file) {
  if (!contains(file.read(0, std::min<uint64_t>(file.size(), 256)), "DCP_")) return;
  fail(ErrorKind::unsupported,
       "{} was saved with SerializationFormat.SAFETENSORS, which torch itself cannot load. Save it "
       "in the default format, or with HuggingFaceStorageWriter",
       quote(file.label()));
}

// Returns the first and last bytes of each blob, for prefetching. A chunk's zip has its pickle just
// before the data, and its directory just after.
std::vector<Span> head_and_tail_spans(const Source& file, const Index& index,
                                      std::span<const size_t> blobs) {
  constexpr uint64_t kEndSize = 1024;
  std::vector<Span> spans;
  for (const size_t number : blobs) {
    const Blob& blob = index.blobs[number];
    const uint64_t size = std::min(blob.size, kEndSize);
    spans.push_back({&file, blob.offset, size});
    spans.push_back({&file, blob.offset + blob.size - size, size});
  }
  return spans;
}

}  // namespace

std::vector<Piece> read_chunks(const SourcePtr& file, const Index& index,
                               std::span<const size_t> blobs) {
  constexpr size_t kBatch = 1024;
  std::vector<Piece> pieces;
  while (!blobs.empty()) {
    // A file is known to be slow only after some reads, so go one blob at a time until then.
    const std::span<const size_t> batch =
        blobs.first(file->is_slow() ? std::min(kBatch, blobs.size()) : 1);
    const Fetch ends(head_and_tail_spans(*file, index, batch));
    for (const size_t number : batch) {
      const Blob& blob = index.blobs[number];
      try {
        pieces.push_back(in_file(file->label(), [&] { return read_chunk(file, index, blob); }));
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::corrupt) refuse_if_safetensors(*file);
        throw;
      }
    }
    blobs = blobs.subspan(batch.size());
  }
  return pieces;
}

void DataFileBuilder::add_mean(const ValuePtr& value, const Box& box, Frames& frames) {
  auto& zip = frames[{value->dtype, box.extent}];
  if (!zip) zip = std::make_shared<pytorch::TensorZip>(value->dtype, box.extent);
  zips_.push_back(zip);
  file_.ranges.push_back({file_.size + zip->data_offset(),
                          Elements{value, box, row_major(box.extent.size())}, Crc::crc32});
  file_.size += zip->size();
}

void DataFileBuilder::add_copy(const SourcePtr& source, const Blob& blob,
                               const RecordPtr& storage) {
  const auto between = [&](uint64_t start, uint64_t end) {
    add(std::make_shared<Record>(Record{.source = source, .offset = start, .size = end - start}));
  };
  const bool is_stored = storage && storage->source == source;
  between(blob.offset, is_stored ? storage->offset : blob.offset + blob.size);
  if (!is_stored) return;
  add(storage);
  between(storage->offset + storage->size, blob.offset + blob.size);
}

void DataFileBuilder::add(const RecordPtr& record) {
  zips_.emplace_back();
  file_.ranges.push_back({file_.size, record});
  file_.size += record->size;
}

OutputFile DataFileBuilder::finish() && {
  file_.frame_range = [zips = std::move(zips_)](size_t number, const Range& range) {
    if (!zips[number]) return std::vector<Patch>();
    auto [before, after] = zips[number]->frame(range.checksum);
    return std::vector<Patch>{{range.offset - zips[number]->data_offset(), std::move(before)},
                              {range.offset + size_of(range.content), std::move(after)}};
  };
  return std::move(file_);
}

}  // namespace ckavg::dcp
